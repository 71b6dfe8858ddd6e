"""What every resource shares: metadata, conditions and the model conventions."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Any, ClassVar, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, model_validator
from pydantic.alias_generators import to_camel

from nodemesh.api.rules import KeyedBy, Rule
from nodemesh.errors import one_line

GROUP = "nodemesh.io"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
LEAVE_FINALIZER = f"{GROUP}/leave"
TIMER_FINALIZER = f"{GROUP}/timer"
RECONCILE_ANNOTATION = f"{GROUP}/reconcile-requested-at"
# Passed as pydantic's validation context, this skips the rules that span fields.
LENIENT = object()


class Key(NamedTuple):
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    def sibling(self, name: str) -> "Key":
        return Key(self.namespace, name)


def _add_rules(schema: dict[str, Any], model: type["Model"]) -> None:
    for rule in model.checks:
        schema.update(rule.add_to(schema))


class Model(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
        json_schema_extra=_add_rules,
    )

    checks: ClassVar[tuple[Rule, ...]] = ()

    @model_validator(mode="after")
    def _check_rules(self, info: ValidationInfo) -> Self:
        for rule in () if info.context is LENIENT else self.checks:
            rule.check(self)
        return self

    def document(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)

    def but(self, **changes: Any) -> Self:
        """Return a copy with these fields changed."""
        return self.model_copy(update=changes)


class Metadata(Model):
    name: str
    generate_name: str | None = None
    namespace: str = "default"
    uid: str = ""
    generation: int = 0
    resource_version: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    finalizers: tuple[str, ...] = ()
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None


class Truth(StrEnum):
    TRUE = "True"
    FALSE = "False"
    UNKNOWN = "Unknown"


class Condition(Model):
    """One observation about the object."""

    type: str
    """What is observed."""
    status: Truth
    """Whether it holds."""
    reason: str
    """Why, as one CamelCase word."""
    message: str
    """Why, for people."""
    observed_generation: int
    """The generation of the spec that this describes."""
    last_transition_time: datetime
    """When `status` last changed."""


class Status(Model):
    """What the operator observed."""

    observed_generation: int = -1
    """The generation of the spec that this status describes; -1 until the operator has seen it."""
    conditions: Annotated[tuple[Condition, ...], KeyedBy("type")] = ()
    """`Ready` always; `Reconciling` and `Stalled` while they are true; and the kind's own."""

    def condition(self, kind: str) -> Condition | None:
        return next((c for c in self.conditions if c.type == kind), None)

    def holds(self, kind: str) -> bool:
        found = self.condition(kind)
        return found is not None and found.status is Truth.TRUE


@dataclass(frozen=True)
class Column:
    """A column of `kubectl get`; a wide one shows only with `-o wide`."""

    name: str
    path: str
    type: str = "string"
    wide: bool = False


def condition_column(name: str, kind: str, field: str = "status", wide: bool = False) -> Column:
    return Column(name, f'.status.conditions[?(@.type=="{kind}")].{field}', wide=wide)


AGE = Column("Age", ".metadata.creationTimestamp", "date")


class Resource(Model):
    plural: ClassVar[str]
    short_names: ClassVar[tuple[str, ...]] = ()
    scalable: ClassVar[bool] = False
    dotted_names: ClassVar[bool] = True
    columns: ClassVar[tuple[Column, ...]]

    metadata: Metadata
    spec: Model
    status: Status
    # Set when the API server holds a spec that these models refuse, as after a downgrade.
    invalid: str | None = Field(default=None, exclude=True)
    unread: frozenset[str] = Field(default=frozenset(), exclude=True)  # The fields left out then.

    @classmethod
    def read(cls, body: dict[str, Any]) -> Self:
        """Parse a stored object. Spec fields that do not parse are left out and named."""
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            problems = error.errors()
        if any(problem["loc"][0] == "status" for problem in problems):
            return cls.read({**body, "status": {}})  # The operator writes a new status.
        broken = {p["loc"][1] for p in problems if p["loc"][0] == "spec" and p["loc"][1:]}
        spec = {name: value for name, value in body["spec"].items() if name not in broken}
        first = problems[0]
        message = one_line(f"{'.'.join(map(str, first['loc']))}: {first['msg']}")
        readable = {**body, "spec": spec, "invalid": message, "unread": broken}
        return cls.model_validate(readable, context=LENIENT)

    @property
    def key(self) -> Key:
        return Key(self.metadata.namespace, self.metadata.name)

    @property
    def deleting(self) -> bool:
        return self.metadata.deletion_timestamp is not None

    @property
    def reconcile_request(self) -> str | None:
        return self.metadata.annotations.get(RECONCILE_ANNOTATION)
