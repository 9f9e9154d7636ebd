"""The path of a call: look up or make a plan, allocate the outputs, launch."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ferrum import tuning
from torch_ferrum.invariance import is_batch_invariant
from torch_ferrum.launch import ALIGNMENT, Candidates, Launch, Spec, Staging, share_addresses, skip, through_copies
from torch_ferrum.ops import backends, layout, overlap
from torch_ferrum.ops.invariant import INVARIANT_OPS
from torch_ferrum.torch_internals import increment_version

# A plan is a few hundred bytes; the limit only stops growth under ever-changing shapes or scalars.
PLAN_LIMIT = 4096


class Hazard(NamedTuple):
    """A written argument and another one. They may overlap if the second starts between `low` and `high` bytes on."""

    written: int
    other: int
    low: int
    high: int


class Plan(NamedTuple):
    allocators: list[Callable[[], Tensor]]
    launch: Launch
    hazards: list[Hazard]


class Given(NamedTuple):
    """Where the tensors, the written tensors and the scalars that make poor keys are among a call's first arguments."""

    tensors: list[int]
    written: list[int]
    unkeyed: list[int]
    absent: tuple[None, ...]
    """The tensors among the other arguments."""

    @classmethod
    def among(cls, count: int, *places: list[int]) -> "Given":
        tensors, written, unkeyed = ([at for at in each if at < count] for each in places)
        return cls(tensors, written, unkeyed, (None,) * (len(places[0]) - len(tensors)))


class Op:
    """One overload of `torch.ops.ferrum`. An `out` argument counts as the first one, here and in `check`."""

    def __init__(
        self,
        schema: str,
        check: Callable[..., Any],
        reference: Callable[..., Any],
        layouts: Mapping[str, layout.Layout],
        handles_overlap: bool,
        other_layouts: Callable[..., Launch] | None = None,
        absent_outputs: int = 0,
        composite: Callable[..., Launch] | None = None,
    ) -> None:
        parsed = torch.parse_schema(schema)
        arguments = sorted(parsed.arguments, key=lambda argument: not argument.kwarg_only)
        self.name: str = parsed.name
        self.overload: str = parsed.overload_name or "default"
        self.family = check.__module__.rpartition(".")[2]
        self.reference, self.composite = reference, composite
        self.names = [argument.name for argument in arguments]
        self.tensors = [at for at, argument in enumerate(arguments) if "Tensor" in str(argument.type)]
        self.written = [at for at, argument in enumerate(arguments) if argument.is_write]
        unkeyed = [at for at, argument in enumerate(arguments) if str(argument.type) in ("float", "List[int]")]
        self._given = [Given.among(count, self.tensors, self.written, unkeyed) for count in range(len(arguments) + 1)]
        self._defaults = tuple(argument.default_value for argument in arguments)
        self._check = check
        self._layouts = {at: layouts.get(self.names[at], layout.dense) for at in self.tensors}
        self._handles_overlap = handles_overlap
        self._other_layouts = other_layouts
        self._absent_outputs: tuple[Any, ...] = (None,) * absent_outputs
        self._plans: dict[tuple, Plan] = tuning.choice_cache()

    def bind(self, args: tuple, out: Tensor | None = None) -> tuple:
        """All arguments in order: the dispatcher drops trailing ones that equal their defaults."""
        if out is not None:
            args = (out, *args)
        return args + self._defaults[len(args) :]

    def check(self, *args: Any, out: Tensor | None = None) -> Any:
        """Checks the arguments and allocates the outputs."""
        args = self.bind(args, out)
        first = self.tensors[0]
        with self._named_errors():
            for at in self.tensors:
                if args[at] is not None and args[at].device != args[first].device:
                    need = f"{args[first].device} like {self.names[first]}"
                    raise ValueError(f"{self.names[at]} must be on {need}, got {args[at].device}")
            return self._check(*args)

    def has_kernel(self, device: torch.device) -> bool:
        """Only an op that is not in the dispatcher may lack one."""
        return hasattr(backends.module(device, self.family), self.name)

    def run(self, *args: Any, out: Tensor | None = None) -> Any:
        """The kernel for every real device."""
        if out is not None:
            args = (out, *args)
        tensor_places, written_places, unkeyed_places, absent = self._given[len(args)]
        tensors = [*self._absent_outputs]
        allocators, launch, hazards = self._find_plan(args, tensor_places, unkeyed_places, tensors)
        if written_places:
            for written, other, low, high in hazards:
                distance = args[other].data_ptr() - args[written].data_ptr()
                if low < distance < high and self._collide(args, written, other, distance):
                    return self.run(*args[:other], args[other].clone(), *args[other + 1 :])
            increment_version([args[at] for at in written_places if args[at] is not None])
        tensors += absent
        if len(allocators) == 1:
            launch(output := allocators[0](), *tensors)
            return output
        outputs = [allocate() for allocate in allocators]
        launch(*outputs, *tensors)
        return tuple(outputs) or None

    def planned(self, *args: Any) -> Callable[..., Any]:
        """`run`, for calls that are known to have the key of this one. The op must not write to an argument."""
        places, _, unkeyed_places, absent = self._given[len(args)]
        allocators, launch, _ = self._find_plan(args, places, unkeyed_places, [])
        pick, before = operator.itemgetter(*places) if len(places) > 1 else lambda args: args[:1], self._absent_outputs

        def run(*args: Any) -> Any:
            launch(output := allocators[0](), *before, *pick(args), *absent)
            return output

        def run_with_several_outputs(*args: Any) -> Any:
            launch(*(outputs := [allocate() for allocate in allocators]), *before, *pick(args), *absent)
            return tuple(outputs)

        return run if len(allocators) == 1 else run_with_several_outputs

    def _find_plan(self, args: tuple, tensor_places: list[int], unkeyed_places: list[int], tensors: list[Any]) -> Plan:
        """Also adds the tensor arguments to `tensors`."""
        key = [*args, is_batch_invariant()]
        for at in tensor_places:
            tensors.append(tensor := args[at])
            if tensor is not None:
                key[at] = (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % ALIGNMENT)
        for at in unkeyed_places:
            if not args[at] or args[at].__class__ is list:
                key[at] = repr(args[at])  # A list has no hash. 0.0 and -0.0 are equal as keys, but not as factors.
        plan = self._plans.get(tuple(key))
        if plan is None:
            if len(self._plans) >= PLAN_LIMIT:
                self._plans.clear()
            plan = self._plans[tuple(key)] = self._plan(self.bind(args))
        return plan

    def _plan(self, args: tuple) -> Plan:
        if is_batch_invariant() and self.name not in INVARIANT_OPS:
            raise NotImplementedError(f"ferrum.{self.name} cannot run under batch_invariant: its bits may vary")
        results = self.check(*args)
        outputs = [results] if isinstance(results, Tensor) else list(results or ())
        specs = {at: Spec.of(args[at]) for at in self.tensors if args[at] is not None}
        hazards = self._hazards(specs)
        allocators = [Spec.of(output).allocator() for output in outputs]
        tensors = outputs + [args[at] for at in self.tensors]
        if tensors[0].numel() == 0:
            return Plan(allocators, skip, [])

        device = tensors[0].device
        copied = {at: spec for at, spec in specs.items() if not self._layouts[at](spec)}
        family = backends.module(device, self.family)
        planner = getattr(family, self.name, self.composite) if self.composite else getattr(family, self.name)
        if copied and self._other_layouts:
            planner, copied = self._other_layouts, {}
        specs.update({at: Spec.dense(spec.shape, spec.dtype, device) for at, spec in copied.items()})
        output_specs = (*map(Spec.of, outputs), *self._absent_outputs)
        launch = planner(*output_specs, *(specs.get(at, value) for at, value in enumerate(args)))

        position = {at: len(output_specs) + index for index, at in enumerate(self.tensors)}
        written = [position[at] for at in self.written]
        if isinstance(launch, Candidates):
            backend = functools.partial(backends.module, device)
            call = tuning.TunedCall(self.name, device, len(outputs), written, backend, exact=is_batch_invariant())
            if call.exact:
                launch = dataclasses.replace(launch, problem=f"{launch.problem}, batch-invariant")
            launch = tuning.choose(launch, call)
        if copied:
            staged = {position[at]: Staging(spec, specs[at]) for at, spec in copied.items()}
            launch = through_copies(launch, layout.copy, staged, read=staged, written=written)
        return Plan(allocators, launch, hazards)

    def _hazards(self, specs: dict[int, Spec]) -> list[Hazard]:
        written = [at for at in self.written if at in specs]
        for at in written:
            if overlap.repeats_elements(specs[at]):
                got = f"shape {list(specs[at].shape)} with strides {list(specs[at].strides)}"
                raise ValueError(f"ferrum.{self.name}: {self.names[at]} must not overlap itself, got {got}")
        if self._handles_overlap:
            return []
        size = {at: spec.span * spec.dtype.itemsize for at, spec in specs.items() if spec.numel}
        pairs = [(at, other) for at in written for other in size if at in size and other != at]
        return [Hazard(at, other, -size[other], size[at]) for at, other in pairs]

    def _collide(self, args: tuple, written: int, other: int, distance: int) -> bool:
        """Whether `other`, which starts inside the span of `written`, must be read from a copy."""
        if not share_addresses(args[written], args[other]):
            return False
        if overlap.interleave(Spec.of(args[written]), Spec.of(args[other]), distance):
            return False
        if other in self.written:
            raise ValueError(
                f"ferrum.{self.name}: {self.names[written]} and {self.names[other]} must not overlap, got tensors "
                f"{abs(distance)} bytes apart. Under torch.compile, pass separate allocations, not views of one"
            )
        return True

    @contextlib.contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError, IndexError) as error:
            raise type(error)(f"ferrum.{self.name}: {error}") from None
