from samebits.engine.graphs import _fill


def padded_as_graphs(engine):
    """On CPU, steps get the padding that a graph would."""
    graphs = engine._worker.forward.graphs
    run, graphs.used = graphs.run, True

    def padded(name, key, function, arrays, tensors, first):
        buffers = [each.new_empty(len(arrays[0]), *each.shape[1:]) for each in tensors]
        _fill(buffers, tensors)
        return run(name, None, function, arrays, buffers, first)

    graphs.run = padded
