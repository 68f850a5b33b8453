"""Numbers that RDKit computes from a molecule's structure, which give any list of SMILES labels to pre-train on."""

import fnmatch
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from raytune_vlm.errors import UserError
from raytune_vlm.settings import suggest
from raytune_vlm.tasks.graph.readers.molecules import parse_smiles

Descriptors = Mapping[str, Callable[[Any], float]]


@functools.cache
def chosen(*patterns: str) -> Descriptors:
    """By name, in the patterns' order. Those of one pattern come in alphabetical order."""
    if not patterns:
        return {}
    from rdkit.Chem.Descriptors import descList

    known, found = dict(descList), dict[str, Any]()
    for pattern in patterns:
        if not (names := sorted(name for name in known if fnmatch.fnmatchcase(name, pattern))):
            raise UserError(f"graph.descriptors: RDKit has no '{pattern}'; {suggest(pattern, known)}")
        found |= {name: known[name] for name in names}
    return found


def compute(smiles: Any, wanted: Descriptors) -> np.ndarray:
    """[1, descriptors]. One that is not defined for this molecule is a missing label."""
    molecule = parse_smiles(smiles)
    values = np.array([[function(molecule) for function in wanted.values()]], float)
    return np.where(np.isfinite(values), values, np.nan)
