"""The way from a dataset's inputs to a backbone's features: preprocessing or tokens, the network, and its precision."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from cbmcore.config.digests import digest
from cbmcore.config.errors import UserError
from cbmcore.data.images.inputs import ImageArray, ImageFiles
from cbmcore.data.images.preprocessing import Preprocessing
from cbmcore.data.inputs import Inputs, SeveralInputs, Vectors, input_kind, inputs_of_type
from cbmcore.data.texts.inputs import Texts
from cbmcore.data.texts.tokens import Tokeniser
from cbmcore.models.encoders import hub_encoders
from cbmcore.models.encoders.backbones import Backbone, BackboneConfig, hub_encoder_for
from cbmcore.models.encoders.hub_encoders import HubEncoder
from cbmcore.models.encoders.inner_layers import joined, parse_layers
from cbmcore.models.encoders.own_backbones import BACKBONES, IMAGENET
from cbmcore.models.encoders.timm_encoders import timm_facts, timm_preprocessing

_MOST_UNREAD = 0.2
_MULTILINGUAL = "hf:sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


@dataclass(frozen=True)
class Pipeline:
    """All that decides a sample's features. Weights store theirs, so that they always read as they were trained."""

    backbone: BackboneConfig
    precision: str
    preprocessing: Preprocessing | None = None
    """For images."""
    encoder: HubEncoder | None = None
    """For a backbone from Hugging Face."""
    vector_size: int = 0
    """For feature columns, their number."""
    parts: tuple["Pipeline", ...] = ()
    """Where a case has several inputs, the pipeline of each."""
    name: str = ""
    """For such a part, its input's name."""
    gaps: tuple[int, ...] = ()
    """For such a part, the features that were sometimes empty. A view or a text that was has its first."""

    @classmethod
    def of(cls, backbone: BackboneConfig, inputs: Inputs, precision: str = "fp32") -> Self:
        """The pipeline with which a new run reads these inputs."""
        if isinstance(inputs, SeveralInputs):
            parts = []
            for part in inputs.parts:
                alone = cls.of(backbone.for_input(input_kind(part.given)), part.given, precision)
                gaps = part.given.gaps if isinstance(part.given, Vectors) else () if part.is_present.all() else (0,)
                parts.append(replace(alone, name=part.name, gaps=gaps))
            return cls(backbone, precision, parts=tuple(parts))
        if isinstance(inputs, Vectors):
            return cls(backbone, precision, vector_size=inputs.values.shape[1])
        preprocessing = None if isinstance(inputs, Texts) else preprocessing_for(backbone, inputs)
        return cls(backbone, precision, preprocessing, hub_encoder_for(backbone, inputs))

    @property
    def reads(self) -> str:
        """`images`, `text`, `features` or `several`."""
        if self.parts:
            return "several"
        if self.preprocessing:
            return "images"
        return "text" if self.encoder else "features"

    @property
    def each_input(self) -> tuple["Pipeline", ...]:
        """Its parts, or for a lone input, itself."""
        return self.parts or (self,)

    def with_backbone(self, backbone: BackboneConfig) -> Self:
        parts = tuple(replace(part, backbone=backbone.for_input(part.reads)) for part in self.parts)
        return replace(self, backbone=backbone, parts=parts)

    def part_to_json(self) -> dict[str, Any]:
        return {field: value for field, value in asdict(self).items() if field not in ("backbone", "parts")}

    @classmethod
    def part_from_json(cls, fields: dict[str, Any], backbone: BackboneConfig) -> Self:
        preprocessing = fields["preprocessing"] and Preprocessing.from_json(fields["preprocessing"])
        encoder = fields["encoder"] and HubEncoder(**fields["encoder"])
        part = cls(backbone, fields["precision"], preprocessing, encoder, fields["vector_size"])
        return replace(part, backbone=backbone.for_input(part.reads), name=fields["name"], gaps=tuple(fields["gaps"]))

    def key(self) -> str:
        """A key of what a frozen backbone makes of any sample."""
        steps = [self.preprocessing.key()] if self.preprocessing else []
        steps += [asdict(self.encoder)] if self.encoder else []
        return digest(self.backbone.identity(), self.backbone.frozen_keys(), self.precision, steps)

    @property
    def layers(self) -> list[str]:
        return parse_layers(self.backbone.layers)

    def with_layers(self, layers: Iterable[str]) -> Self:
        return replace(self, backbone=self.backbone.model_copy(update={"layers": joined(layers)}))

    def build(self, load_weights: bool = True) -> Backbone:
        shape = self.preprocessing.size if self.preprocessing else (self.vector_size,)
        return Backbone(self.backbone, shape, load_weights, self.encoder)

    def tokeniser(self, definition: str = "") -> Tokeniser:
        """The encoder's own, unless its `definition` is given."""
        assert self.encoder is not None
        definition = definition or hub_encoders.tokeniser_of(self.backbone.name)
        return Tokeniser(definition, self.encoder.max_tokens, self.encoder.prompt)


def check_texts(backbone: BackboneConfig, inputs: Inputs) -> list[str]:
    """Return notes on what the encoder doesn't get to see of some texts. Refuse if it can't read many of them."""
    if isinstance(inputs, SeveralInputs):
        texts = [texts for _, texts in inputs_of_type(inputs, Texts)]
        return check_texts(backbone.for_input("text"), texts[0]) if texts else []
    if not isinstance(inputs, Texts):
        return []
    tokeniser = Pipeline.of(backbone, inputs).tokeniser()
    survey = tokeniser.survey(inputs)
    notes = []
    unread = f"{len(survey.unread):,} of {len(inputs):,} texts become mostly [UNK], the token for unknown letters"
    if len(survey.unread) > _MOST_UNREAD * len(inputs):
        raise UserError(
            f"{unread}, such as {inputs.values[survey.unread[0]][:40]!r}. {survey.unknown_share:.0%} of all tokens are "
            f"unknown to {backbone.name}. Take an encoder for this script, such as --set backbone.name={_MULTILINGUAL}."
        )
    if survey.unread:
        notes.append(f"{unread}.")
    if survey.cut:
        notes.append(f"{survey.cut:,} of {len(inputs):,} texts are cut at the encoder's {tokeniser.max_tokens} tokens.")
    return notes


def trained_parameters(backbone: BackboneConfig, inputs: Inputs) -> int:
    """About how many of the backbone's parameters a run stores."""
    if backbone.frozen or backbone.family == "built_in":
        return 0
    pipeline = Pipeline.of(backbone, inputs)
    if backbone.family == "own":
        return sum(parameter.numel() for parameter in pipeline.build().parameters())
    return pipeline.encoder.parameters if pipeline.encoder else timm_facts(backbone.name)["parameters"]


def preprocessing_for(backbone: BackboneConfig, inputs: ImageArray | ImageFiles) -> Preprocessing:
    rendered_side = inputs.size if isinstance(inputs, ImageArray) else None
    preprocessing = _usual_preprocessing(backbone, rendered_side)
    if rendered_side:  # Rendered images are resized whole.
        preprocessing = replace(preprocessing, resized=(rendered_side, rendered_side), crop=False)
    if isinstance(inputs, ImageFiles):
        whole: dict[str, Any] = {"resized": preprocessing.size, "fit": inputs.fit} if inputs.fit else {}
        preprocessing = replace(preprocessing, decoding=inputs.decoding, **whole)
    return preprocessing if backbone.normalise else replace(preprocessing, mean=(0.0, 0.0, 0.0), std=(1.0, 1.0, 1.0))


def _usual_preprocessing(backbone: BackboneConfig, rendered_side: int | None) -> Preprocessing:
    if backbone.family == "timm":
        return timm_preprocessing(backbone.name, backbone.image_size)
    if backbone.family == "hub":
        usual = hub_encoders.usual_preprocessing(backbone.name)
        return usual.with_height(backbone.image_size or usual.size[0])
    if backbone.family == "own":
        registered = BACKBONES[backbone.name]
        side = backbone.image_size or registered.image_size
        statistics = (registered.mean, registered.std)
    else:
        side = backbone.image_size or (224 if backbone.name == "two_conv" else rendered_side or 64)
        statistics = IMAGENET
    return Preprocessing((side, side), (side, side), False, "bilinear", *statistics)
