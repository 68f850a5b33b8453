"""Gathers molecules to pre-train on, without any that the benchmark's sets hold out."""

from collections.abc import Sequence
from pathlib import Path

import pandas

from raytune_vlm.tasks.graph.readers.molecules import rdkit


def _keys(smiles: str) -> tuple[str, str] | None:
    """The largest fragment and its Murcko scaffold, without stereochemistry; so a salt or an isomer counts as it."""
    from rdkit.Chem.Scaffolds.MurckoScaffold import MurckoScaffoldSmiles

    chem = rdkit()
    if not (whole := chem.MolFromSmiles(smiles)) or not whole.GetNumAtoms():
        return None
    main = max(chem.GetMolFrags(whole, asMols=True), key=lambda part: part.GetNumAtoms())
    return chem.MolToSmiles(main, isomericSmiles=False), MurckoScaffoldSmiles(mol=main)


def _smiles(file: Path) -> pandas.Series:
    return pandas.read_csv(file, usecols=["smiles"])["smiles"].fillna("").str.strip()


def _of_split(folder: Path, split: str) -> list[str]:
    places = pandas.read_csv(folder / f"split/scaffold/{split}.csv.gz", header=None)[0]
    return _smiles(folder / "mapping/mol.csv.gz")[places].tolist()


def write_corpus(sets: Sequence[Path], others: Sequence[Path], file: Path) -> dict[str, dict[str, int]]:
    """The OGB `sets`' training molecules and those of the `others`, with no label. Returns what each source gave.

    A molecule is left out if it, or its scaffold, is in any set's validation or test split.
    """
    held = (_keys(one) for folder in sets for split in ("valid", "test") for one in _of_split(folder, split))
    barred = {key for keys in held for key in keys or ()} - {""}  # having no ring is not a scaffold
    sources = {f"{folder.name}, train": _of_split(folder, "train") for folder in sets}
    sources |= {str(other): _smiles(other).tolist() for other in others}
    kept: dict[str, str] = {}
    counts = {name: dict.fromkeys(("kept", "held_out", "repeated", "invalid"), 0) for name in sources}
    for name, molecules in sources.items():
        for smiles in molecules:
            if (keys := _keys(smiles)) is None:
                fate = "invalid"
            elif barred.intersection(keys):
                fate = "held_out"
            elif keys[0] in kept:
                fate = "repeated"
            else:
                fate, kept[keys[0]] = "kept", smiles
            counts[name][fate] += 1
    file.parent.mkdir(parents=True, exist_ok=True)
    pandas.DataFrame({"smiles": list(kept.values())}).to_csv(file, index=False)
    return counts
