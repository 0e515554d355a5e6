"""The model, and one short file for each family: its wiring and its checkpoint names."""

from samebits.models import deepseek_v3, deepseek_v4, llama, minimax_m3
from samebits.models.family import Family
from samebits.models.model import Model

FAMILIES: dict[str, Family] = {
    model_type: family
    for family in (*llama.FAMILIES, minimax_m3.FAMILY, *deepseek_v3.FAMILIES, deepseek_v4.FAMILY)
    for model_type in family.model_types
}

__all__ = ["FAMILIES", "Family", "Model"]
