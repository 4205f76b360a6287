"""Loads the models that the options name, and makes streams for them."""

from collections.abc import Mapping

import torch

from acclimate.bank.reference_loading import check_accuracy, describe_reference, load_reference
from acclimate.bank.search import choose_search
from acclimate.classifiers.loading import load_generics, load_source
from acclimate.classifiers.reference_files import find_reference
from acclimate.engines.devices import (
    choose_device,
    has_bf16,
    limit_threads,
    plain_modes,
    trains_in_bf16,
)
from acclimate.engines.encoder import Encoder
from acclimate.engines.renormaliser import Renormaliser, can_renormalise
from acclimate.errors import SettingError
from acclimate.imaging.samples import Decoding
from acclimate.learners import Learner, find_learner
from acclimate.learners.trainer import Trainer
from acclimate.methods import find_method
from acclimate.options import METHOD, Options, StreamSettings
from acclimate.streams.journal import Journal
from acclimate.streams.prediction_log import PredictionLog
from acclimate.streams.stream import Stream, StreamConfig
from acclimate.streams.student import Tuning
from acclimate.streams.thumbnails import ReferenceThumbnails

# Labelling is hundreds of small operations, and on a GPU dozens of them would wait for the device.
_MOST_ROWS_ON_THE_HOST = 16_384


class StreamFactory:
    def __init__(self, options: Options) -> None:
        self.options = options
        # Whatever can be checked is checked first: a typo should not cost a download.
        Decoding(options.bit_depth, options.bands)
        files = None if options.reference is None else find_reference(options.reference)
        self.log = None if options.prediction_log is None else PredictionLog(options.prediction_log)
        limit_threads()
        self.device = device = choose_device(options.device)
        is_large = options.bank_capacity > _MOST_ROWS_ON_THE_HOST or options.search == "faiss"
        self.bank_device = device if is_large else torch.device("cpu")
        search = choose_search(options.search, self.bank_device)
        with torch.inference_mode(False):
            self.source = load_source(options)
            self.check_method(options.method)
            if files:
                files.class_indices(self.source.labels)
            generics = load_generics(options.generic)
            self.encoder = Encoder(self.source, generics, device, options, self.bank_device)
        reference = load_reference(files, self.encoder) if files else None
        if reference and options.check_reference:
            check_accuracy(reference, self.source.labels)
        self.reference_info = describe_reference(reference) if reference else None
        shown = files if options.thumbnails else None
        self.reference_thumbnails = ReferenceThumbnails(shown, self.encoder)
        self.config = StreamConfig(
            StreamSettings.pick(vars(options)),
            options.bank_capacity,
            search,
            self.source.labels.names,
            self.create_learner,
            reference,
            self._create_renormaliser(),
            options.answers_kept,
            # A black box's outputs say too little about an image to notice a change or a stranger.
            Tuning() if options.shortcut and not self.source.black_box else None,
            self.encoder.extract,
        )

    def create(self, name: str) -> Stream:
        return Stream(name, self.config)

    def restore(
        self, name: str, parts: Mapping[str, bytes], former_names: Mapping[int, str]
    ) -> Journal:
        """`former_names` are the classes' names, for a stream that was stored without them."""
        return Journal.restore(self.create(name), parts, self.bank_device, former_names)

    def create_learner(self, name: str) -> Learner:
        bf16 = trains_in_bf16(self.device, self.options.precision)
        with plain_modes(self.device):
            return find_learner(name)(
                Trainer(self.source, self.device, bf16=bf16, step_memory=self.options.step_memory)
            )

    def _create_renormaliser(self) -> Renormaliser | None:
        if not (self.options.renormalise and can_renormalise(self.source)):
            return None
        bf16 = not self.encoder.engines[0].is_exact and has_bf16(self.device)
        with plain_modes(self.device):
            return Renormaliser(self.source, self.device, bf16=bf16)

    def lacks_features_for(self, method: str) -> bool:
        return bool(self.source.black_box) and find_method(method).needs_source_features

    def check_method(self, method: str) -> None:
        if self.lacks_features_for(method):
            raise SettingError(
                f"{method} needs the model's own features, and this model gives only its "
                f"outputs: use {METHOD}."
            )
