"""Molecules from SMILES, with OGB's categories for atoms and bonds."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from raytune_vlm import storage
from raytune_vlm.data.tables import field_name, read_text
from raytune_vlm.errors import RecordError, UserError
from raytune_vlm.tasks.graph.graph import Graph, make_graph
from raytune_vlm.tasks.sources import require_extra

ATOM_SIZES, BOND_SIZES = (119, 5, 12, 12, 10, 6, 6, 2, 2), (5, 6, 2)
MAX_SMILES = 20_000
LISTS = (".smi", ".smiles", ".txt")
_CHIRALITY = ("CHI_UNSPECIFIED", "CHI_TETRAHEDRAL_CW", "CHI_TETRAHEDRAL_CCW", "CHI_OTHER")
_HYBRIDISATION = ("SP", "SP2", "SP3", "SP3D", "SP3D2")
_BONDS = ("SINGLE", "DOUBLE", "TRIPLE", "AROMATIC")
_STEREO = ("STEREONONE", "STEREOZ", "STEREOE", "STEREOCIS", "STEREOTRANS")
_ELEMENTS = (
    "H He Li Be B C N O F Ne Na Mg Al Si P S Cl Ar K Ca Sc Ti V Cr Mn Fe Co Ni Cu Zn Ga Ge As Se Br Kr Rb Sr Y Zr Nb "
    "Mo Tc Ru Rh Pd Ag Cd In Sn Sb Te I Xe Cs Ba La Ce Pr Nd Pm Sm Eu Gd Tb Dy Ho Er Tm Yb Lu Hf Ta W Re Os Ir Pt Au "
    "Hg Tl Pb Bi Po At Rn Fr Ra Ac Th Pa U Np Pu Am Cm Bk Cf Es Fm Md No Lr Rf Db Sg Bh Hs Mt Ds Rg Cn Nh Fl Mc Lv "
    "Ts Og"
)


def element(category: int) -> str:
    """The symbol for an atom's first attribute. OGB's sets are drawn without RDKit."""
    return dict(enumerate(_ELEMENTS.split())).get(category, "*")


def rdkit() -> Any:
    require_extra("smiles", "rdkit", "the format smiles")
    from rdkit import Chem, rdBase

    rdBase.DisableLog("rdApp.*")
    return Chem


def listed(file: str, names: Sequence[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """A SMILES file: a molecule on each line, and after it any name. `names` are those of the field, or a heading."""
    if not storage.exists(file):
        raise UserError(f"{file} is missing")
    for position, line in enumerate(read_text(file).splitlines(), 1):
        found = re.fullmatch(r"([^\s#]\S*(?: \|[^|]*\|)?)\s*(.*)", line.strip())
        if found and field_name(found[1]) not in names:
            yield position, {names[0]: found[1], **({"id": found[2]} if found[2] else {})}


def parse_smiles(smiles: Any) -> Any:
    text = smiles.strip() if isinstance(smiles, str) else ""
    if len(text) > MAX_SMILES:
        raise RecordError(f"its SMILES is over {MAX_SMILES:,} characters")
    # RDKit would quietly stop at a space or at a character that is not ASCII. Only CXSMILES may follow a space.
    whole = text.isascii() and len(text.partition(" |")[0].split()) == 1
    if not whole or (molecule := rdkit().MolFromSmiles(text)) is None:
        raise RecordError(f"{smiles!r:.80} is not the SMILES of a valid molecule")
    return molecule


def _place(value: Any, known: Sequence[Any]) -> int:
    """Anything else is the one category after them."""
    return known.index(value) if value in known else len(known)


def molecule_graph(smiles: Any) -> Graph:
    molecule = parse_smiles(smiles)
    atoms = [
        (
            _place(atom.GetAtomicNum(), range(1, 119)),
            _place(atom.GetChiralTag().name, _CHIRALITY),
            _place(atom.GetTotalDegree(), range(11)),
            _place(atom.GetFormalCharge(), range(-5, 6)),
            _place(atom.GetTotalNumHs(), range(9)),
            _place(atom.GetNumRadicalElectrons(), range(5)),
            _place(atom.GetHybridization().name, _HYBRIDISATION),
            atom.GetIsAromatic(),
            atom.IsInRing(),
        )
        for atom in molecule.GetAtoms()
    ]
    bonds = [
        (
            bond.GetBeginAtomIdx(),
            bond.GetEndAtomIdx(),
            _place(bond.GetBondType().name, _BONDS),
            _place(bond.GetStereo().name, _STEREO),
            bond.GetIsConjugated(),
        )
        for bond in molecule.GetBonds()
    ]
    table = np.array(bonds, np.int64).reshape(-1, 5)
    return make_graph(len(atoms), table[:, :2], False, True, node_values=atoms, edge_values=table[:, 2:])


def scaffold(smiles: Any) -> str:
    """The molecule's rings and what joins them."""
    molecule = parse_smiles(smiles)
    from rdkit.Chem.Scaffolds.MurckoScaffold import MurckoScaffoldSmiles

    return MurckoScaffoldSmiles(mol=molecule, includeChirality=True)
