"""A plugin's side of the contract, driven without an engine."""

from omnizoo.checkpoint import Checkpoint, open_files
from omnizoo.kernels.reference import ReferenceKernels
from omnizoo.media.settings import MediaSettings
from omnizoo.model.loading.blueprint import Blueprint
from omnizoo.model.model import Model
from omnizoo.plugin import Budget, Embedded, ImageSize, VideoSize
from omnizoo.plugin.discovery import Plugins
from omnizoo.prompt.builder import PromptBuilder
from omnizoo.prompt.limits import Limits
from omnizoo.prompt.reader import ItemReader
from omnizoo.prompt.tokenizer import PromptTokenizer


def checkpoint_in(folder):
    return Checkpoint(open_files(str(folder), "config.json"))


def modality_of(folder, kind):
    return next(modality for modality in Plugins().family(checkpoint_in(folder)).modalities if modality.kind == kind)


def prompt_builder(folder):
    family = Plugins().family(checkpoint_in(folder))
    placeholders = [modality.placeholder for modality in family.modalities]
    tokenizer = PromptTokenizer(family.prompt_format, family.stop_tokens, placeholders)
    return PromptBuilder(family, tokenizer, ItemReader(family, {}, Limits.read(None, family), MediaSettings()), None)


def size_of(item):
    """Of a PIL image, or of a `Video`."""
    if hasattr(item, "frames"):
        count, height, width, _ = item.frames.shape
        return VideoSize(width=width, height=height, num_frames=count)
    return ImageSize(width=item.width, height=item.height)


def embeddings_of(folder, kind, items, **options):
    """These items' precomputed embeddings, in the family's form."""
    checkpoint = checkpoint_in(folder)
    blueprint = Blueprint(Plugins().family(checkpoint), checkpoint, dummy=False)
    encoder = Model(blueprint, [kind], ReferenceKernels(), None).base.encoders[kind]
    modality = modality_of(folder, kind)
    embedded = []
    for item in items:
        layout = modality.layout(size_of(item), modality.options.updated(options), Budget())
        outputs = encoder.encode(list(modality.preprocess(item, layout)))
        embedded.append(Embedded(layout=layout, features=encoder.assemble(outputs, layout)))
    return modality.to_embeddings(embedded)
