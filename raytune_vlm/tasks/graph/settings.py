"""The `graph` part of the recipe, and what the task adds to `model` and to a source."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveInt, ValidationInfo, model_validator

from raytune_vlm import credentials
from raytune_vlm.data.settings import Source
from raytune_vlm.models.settings import LoraSettings, ModelSettings
from raytune_vlm.settings import NOT_IN_SHARDS, Settings, resolve_path

PRESETS = {  # width and layers
    "tiny": (128, 2),
    "mini": (256, 4),
    "small": (512, 4),
    "medium": (512, 8),
    "base": (768, 12),
    "base24": (768, 24),
    "base48": (768, 48),
    "large": (1024, 24),
    "xlarge": (1280, 36),
    "xxlarge": (1600, 48),
}
PASSWORD_VARIABLE = "RAYTUNE_VLM_SQL_PASSWORD"
_ADDED = [("type_slot", True), ("descriptors", []), ("ranked_edges", None)]

Names = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Rate = Annotated[float, Field(ge=0, lt=1)]
Shares = tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat]


def _refuse_idle(settings: Settings, names: str, reason: str) -> None:
    """A key that was changed and would have no effect is a mistake."""
    for name in names.split():
        if getattr(settings, name) != type(settings).model_fields[name].default:
            raise ValueError(f"{name} {reason}")


def _preset_or_folder(value: Any, info: ValidationInfo) -> Any:
    return str(value) if isinstance(value, str) and value in PRESETS else resolve_path(value, info)


class GraphSource(Source):
    split: str | None = None
    """`train`, `validation` or `test`: the source's own split, or else a seeded one. Default: all of it."""
    fields: dict[str, str] = {}
    """Your name for a field of the format, such as `{smiles: structure}`."""
    directed: bool | None = None
    """`false` makes every edge two-way. Default: what the format says."""
    scheme: str | None = None
    """The folder under `split/`, for an OGB set that has several."""
    table: str | None = None
    """Read this table or view; `path` is then a SQLite file or a database's URL, without its password."""

    @model_validator(mode="before")
    @classmethod
    def _name_the_variable(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("table") and credentials.holds_secret(str(values.get("path"))):
            raise ValueError(f"{credentials.REFUSAL}: {PASSWORD_VARIABLE}")
        return values

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        _refuse_idle(self, "images", "has no meaning for graphs")
        if self.format != "ogb":
            _refuse_idle(self, "scheme", "is for the format ogb")
        if self.format in ("tu", "ogb", "edge_list"):
            _refuse_idle(self, "table", f"cannot go with the format {self.format}, which is a folder of files")
        if self.format in ("tu", "ogb"):
            _refuse_idle(self, "fields", f"cannot go with the format {self.format}, whose files have no header")
        if self.format == "smiles":
            _refuse_idle(self, "directed", "has no meaning for molecules")
        return self


class GraphLora(LoraSettings):
    rank: int = Field(0, ge=0)
    """0 trains in full. LoRA needs weights to start from."""


class GraphModelSettings(ModelSettings):
    name: Annotated[str, BeforeValidator(_preset_or_folder)] = "tiny"
    """A preset from `tiny` to `xxlarge`, which starts at random; or the folder of a saved graph model."""
    backbone: Literal["llama", "gpt2"] | None = None
    """The kind of block. Default: `llama`."""
    hidden_size: PositiveInt | None = None
    """Default: the preset's."""
    layers: PositiveInt | None = None
    """Default: the preset's."""
    heads: PositiveInt | None = None
    """Attention heads. Default: one for every 64 of `hidden_size`."""
    intermediate_size: PositiveInt | None = None
    """The width of a block's MLP. Default: four times `hidden_size`."""
    activation: Literal["silu", "gelu", "gelu_new", "relu", "relu2", "leaky_relu", "mish"] | None = None
    """Default: `silu` for Llama, `gelu` for GPT-2."""
    aggregation: Literal["gated", "sum"] | None = None
    """How a row's embeddings become one. Default: `gated`, with a learned vector for each slot."""
    layer_scale: NonNegativeFloat | None = None
    """The starting value of a learned vector that multiplies each residual branch. Default: 0, for none."""
    initializer_range: float = Field(0.02, gt=0)
    """The deviation of random weights."""
    causal: bool | None = None
    """Whether a position sees only earlier ones. Default: only where the next token is predicted."""
    attention_dropout: Rate = 0
    """On the attention weights."""
    embed_dropout: Rate = 0
    """On the token embeddings, before a row is aggregated."""
    float_dropout: Rate = 0
    """On the raw float attributes, before they are projected."""
    mlp_dropout: Rate = 0
    """In the middle and at the end of a block's MLP."""
    path_dropout: Rate = 0
    """Stochastic depth: the chance that a sample skips a branch of the last block. It rises from 0 in the first."""
    head_layers: list[PositiveInt] = []
    """Hidden widths of the task's head. Default: it is linear."""
    head_dropout: Rate = 0
    """Before each layer of the task's head."""
    pooling: Literal["last", "sum", "mean"] = "last"
    """How the outputs at a sequence's positions become one."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        unused = "revision processor trust_remote_code attention quantization double_quantization"
        _refuse_idle(self, unused, "is not offered for graph models")
        return self


class GraphOptions(Settings):
    objective: Literal["classification", "regression", "clustering", "next_token", "masked"] = "classification"
    """What is learnt. Classification with several label columns is multi-label. The last two pre-train."""
    level: Literal["graph", "node", "all_nodes", "edge"] = "graph"
    """What has a label: the graph, one node, each of a graph's nodes, or a pair of nodes."""
    loss: Annotated[Literal["auto", "l1", "auc"], NOT_IN_SHARDS] = "auto"
    """`auto` is cross-entropy or squared error. `l1` is for regression, and `auc` for two classes."""
    task_ratio: Annotated[float, NOT_IN_SHARDS] = Field(1, gt=0, le=1)
    """The labels' share of the loss. The rest is for predicting the next token."""
    labels: Names = []
    """The label fields of a table or of JSON; `*` matches any text. Default: `label`, `y` or `target`."""
    descriptors: Names = []
    """For pre-training on SMILES: regress these RDKit descriptors, such as `[TPSA, Num*]`, in place of labels."""
    node_attributes: Names = []
    """The categorical fields of nodes in `node_link` and `edge_list` data."""
    edge_attributes: Names = []
    """The same for edges."""
    node_floats: Names = []
    """The continuous fields of nodes in `node_link` and `edge_list` data. A field may hold a list."""
    edge_floats: Names = []
    """The same for edges."""
    use_floats: bool = True
    """Give the model the continuous attributes: as raw vectors in rows, and as digits in flat tokens."""
    split_by: Literal["auto", "random"] = "auto"
    """For a source without splits. `auto` parts molecules by scaffold, and anything else at random."""
    split_shares: Shares = (0.8, 0.1, 0.1)
    """The shares of train, validation and test in such a source."""
    split_seed: int = Field(42, ge=0, lt=2**32)
    """Decides a random split, and the negative pairs of evaluation."""
    tokens: Literal["stacked", "long", "flat"] = "stacked"
    """A row for each visited node; rows for nodes and edges in turn; or a position for each token."""
    type_slot: bool = True
    """Rows: a slot holds each step's type. Without it edges lose their direction, and a jump takes a row."""
    indices: Annotated[Literal["cyclic", "ordered", "random"], NOT_IN_SHARDS] = "cyclic"
    """Nodes are numbered as they appear, from a random start or from 0; or they get random numbers."""
    scope: int = Field(512, ge=2, le=4096)
    """How many node numbers there are, and so the most nodes in a graph or subgraph."""
    scope_base: int | None = Field(None, ge=2)
    """Flat: a node number from this one up takes two tokens."""
    placement: Literal["first", "last", "random", "all", "mix"] = "first"
    """Flat: which visits of a node or edge carry its attributes. `mix` draws one of the first three each time."""
    shuffle_attributes: Annotated[bool, NOT_IN_SHARDS] = False
    """Flat: write categorical attributes in random order."""
    ignored_value: int | None = None
    """Flat: leave out attributes of this value."""
    omit_two_way: bool = True
    """Flat: a step along a two-way edge has no token for its type."""
    digits: int = Field(4, ge=1, le=9)
    """Flat: significant digits of a continuous attribute."""
    shared_vocabulary: bool = False
    """A value has the same token in every column."""
    max_length: int = Field(1024, ge=8, le=65536)
    """Most positions in a sequence. A larger graph is rejected; a subgraph is made smaller."""
    walks: Annotated[int, NOT_IN_SHARDS] = Field(1, ge=1, le=256)
    """Walks whose outputs are averaged in evaluation and prediction."""
    neighbours: list[tuple[PositiveInt, PositiveInt]] = Field([(1, 14)], min_length=1)
    """`[depth, fan-out]` of the subgraph around a target in one large graph. One entry is drawn for each visit."""
    identity_block: int | None = Field(None, ge=2)
    """Tell a large graph's nodes apart by two more attributes: their number divided by this, and the remainder."""
    identity_group: int | None = Field(None, ge=0)
    """Or by one more: their rank among the nodes that agree in this categorical column, counted from 0."""
    negatives: int = Field(1, ge=1, le=1000)
    """Negative pairs drawn for each edge; and in the `auc` loss, negatives compared with each positive."""
    negative_sampling: Literal["global", "local"] = "global"
    """Any two unlinked nodes; or the edge with its head, its tail or its relation replaced."""
    frequency_weights: bool = False
    """In a knowledge graph, weigh a triple down the more often its head and its tail have that relation."""
    ranked_edges: PositiveInt | None = None
    """Where an OGB split gives each edge its own negatives, keep this many edges, drawn by `split_seed`."""
    mask_ratio: Annotated[Annotated[float, Field(gt=0, le=1)] | Literal["power", "cosine"], NOT_IN_SHARDS] = "power"
    """The share chosen for masking: fixed, or drawn for each graph as 1 - u^`mask_power` or cos(πu/2)."""
    mask_power: Annotated[float, NOT_IN_SHARDS] = Field(1, gt=0)
    """Lower values mask less."""
    mask_shares: Annotated[Shares, NOT_IN_SHARDS] = (0.8, 0.0, 0.2)
    """Of what is chosen, the shares that are masked, replaced at random, and kept."""

    @property
    def pretrains(self) -> bool:
        return self.objective in ("next_token", "masked")

    @property
    def predicts_next(self) -> bool:
        return self.objective == "next_token" or self.task_ratio < 1

    @property
    def target_count(self) -> int:
        """How many of a graph's nodes its one label is about."""
        return {"node": 1, "edge": 2}.get(self.level, 0)

    def for_key(self, **chosen: Any) -> dict[str, Any]:
        """`model_dump`, for what is stored. An option that came after format 1 is there only where it was changed."""
        return {name: value for name, value in self.model_dump(**chosen).items() if (name, value) not in _ADDED}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        rows = self.tokens != "flat"
        idle = {
            "scope_base placement shuffle_attributes ignored_value omit_two_way digits": (rows, "needs tokens: flat"),
            "type_slot": (not rows, "needs tokens in rows; flat ones have omit_two_way"),
            "mask_ratio mask_power mask_shares": (self.objective != "masked", "needs objective: masked"),
            "mask_power": (self.mask_ratio != "power", "needs mask_ratio: power"),
            "task_ratio loss labels": (self.pretrains, "has no meaning in pre-training"),
            "descriptors": (
                (self.objective, self.level) != ("regression", "graph") or bool(self.labels),
                "needs objective: regression at level: graph, and no labels",
            ),
            "neighbours identity_block identity_group": (not self.target_count, "needs level: node or edge"),
            "negative_sampling frequency_weights ranked_edges": (self.level != "edge", "needs level: edge"),
            "negatives": (self.level != "edge" and self.loss != "auc", "needs level: edge, or loss: auc"),
            "walks": (self.objective == "clustering", "must be 1 in clustering, where each walk numbers them anew"),
            "node_floats edge_floats": (not self.use_floats, "needs use_floats"),
            "identity_group": (bool(self.identity_block), "cannot go with identity_block"),
        }
        for names, (applies, reason) in idle.items():
            if applies:
                _refuse_idle(self, names, reason)
        if self.loss != "auto" and self.objective != {"l1": "regression", "auc": "classification"}[self.loss]:
            raise ValueError(f"the loss {self.loss} does not suit {self.objective}")
        if self.objective == "clustering" and self.level != "all_nodes":
            raise ValueError("clustering needs level: all_nodes")
        if any(abs(sum(shares) - 1) > 1e-6 for shares in (self.split_shares, self.mask_shares)):
            raise ValueError("split_shares and mask_shares must each add up to 1")
        return self
