"""The inputs on which two models are compared. Files are read again at each iteration, so only one is in memory."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from stridescope.accuracy.runners import Sample
from stridescope.accuracy.sample_files import split_samples
from stridescope.errors import InputError
from stridescope.options import InputSpec
from stridescope.session.inputs import InputSource
from stridescope.session.session import Session

type SampleSource = InputSpec | Mapping[str, Any] | Sequence[Mapping[str, Any]]
"""One sample, or several: a list, or an `InputSpec` that `split_samples` splits."""


class SampleSet:
    """Validates every sample against the model of `session`, which generates the inputs that a sample omits."""

    def __init__(self, session: Session, source: SampleSource) -> None:
        self._session = session
        self._sources: Sequence[InputSource]
        if isinstance(source, InputSpec):
            self._sources = split_samples(source)
        else:
            self._sources = [source] if isinstance(source, Mapping) else source
        if not self._sources:
            raise InputError("inputs is an empty list; it needs at least one sample")
        first_session = self._resolve_sample(0)
        self.first, self.has_random_inputs = first_session.prepare_run().inputs, first_session.has_random_inputs
        self.has_varying_shapes = False
        for index in range(1, len(self)):
            sample_session = self._resolve_sample(index)
            plan, inputs = sample_session.prepare_run()
            self.has_random_inputs |= sample_session.has_random_inputs
            self.has_varying_shapes |= any(array.shape != self.first[name].shape for name, array in inputs.items())
            if plan is not first_session.prepare_run().plan:
                raise InputError(
                    f"{self._describe_sample(index)} gives the model another structure than"
                    f" {self._describe_sample(0)}; analyze samples of one shape at a time"
                )

    def __len__(self) -> int:
        return len(self._sources)

    def __iter__(self) -> Iterator[Sample]:
        yield self.first
        for index in range(1, len(self)):
            yield self._resolve_sample(index).prepare_run().inputs

    def list_files(self) -> list[str]:
        specs = (source for source in self._sources if isinstance(source, InputSpec))
        return [path for spec in specs for path in spec.list_files(self._session.path)]

    def _describe_sample(self, index: int) -> str:
        source = self._sources[index]
        path = isinstance(source, InputSpec) and (source.images[0].path if source.images else source.file)
        return Path(path).name if path else f"sample {index}"

    def _resolve_sample(self, index: int) -> Session:
        session = self._session.clone_with_inputs(self._sources[index])
        try:
            session.prepare_run()
        except InputError as error:
            if len(self) == 1 or self._describe_sample(index) in str(error):
                raise
            raise InputError(f"{self._describe_sample(index)}: {error}") from error
        return session
