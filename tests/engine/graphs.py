from types import SimpleNamespace

from samebits.engine.graphs import _fill


def padded_as_graphs(engine):
    """On CPU, steps get the padding and the shared buffers of graphs. A replay calls the function again."""
    graphs = engine._worker.forward.graphs

    def capture(name, function, inputs):
        outputs = [graphs._buffer((name, "out", i), len(each), each) for i, each in enumerate(function(inputs))]
        return SimpleNamespace(replay=lambda: _fill(outputs, function(inputs))), outputs

    graphs.used, graphs._capture = True, capture
