"""A mypy plugin that checks `replace` and `set_status`. Enable it with `plugins = ["api.mypy"]`.

No annotation can say "any of this class's fields" or "the class of that object's status".
"""

from collections.abc import Callable

from mypy.expandtype import expand_type_by_instance
from mypy.nodes import ARG_NAMED_OPT, TypeInfo
from mypy.plugin import MethodContext, MethodSigContext, Plugin
from mypy.subtypes import find_member, is_subtype
from mypy.types import CallableType, FunctionLike, Instance, Type, TypeVarType, get_proper_type

_MODEL = "api.model.Model"
_SET_STATUS = "controller.runtime.context.Context.set_status"


class ModelPlugin(Plugin):
    def get_method_signature_hook(
        self, fullname: str
    ) -> Callable[[MethodSigContext], FunctionLike] | None:
        # The name starts with the object's own class, which may be local to a function.
        return _replace_signature if fullname.endswith(".replace") else None

    def get_method_hook(self, fullname: str) -> Callable[[MethodContext], Type] | None:
        return _check_status if fullname == _SET_STATUS else None


def _instance(type_: Type) -> Instance | None:
    proper = get_proper_type(type_)
    if isinstance(proper, TypeVarType):
        return _instance(proper.upper_bound)
    return proper if isinstance(proper, Instance) else None


def _replace_signature(call: MethodSigContext) -> CallableType:
    model = _instance(call.type)
    if model is None or not _has_our_replace(model.type):
        return call.default_signature
    init = model.type.get_method("__init__")
    if init is None or not isinstance(init.type, CallableType):
        return call.default_signature
    fields = expand_type_by_instance(init.type, model)
    return call.default_signature.copy_modified(
        arg_names=fields.arg_names[1:],
        arg_types=fields.arg_types[1:],
        arg_kinds=[ARG_NAMED_OPT] * len(fields.arg_names[1:]),
        name=f"replace of {model.type.name}",
    )


def _has_our_replace(model: TypeInfo) -> bool:
    owner = model.get_containing_type_info("replace")
    return owner is not None and owner.fullname == _MODEL and model.fullname != _MODEL


def _check_status(call: MethodContext) -> Type:
    objects, statuses = call.arg_types[:2]
    if objects and statuses and (obj := _instance(objects[0])):
        declared = find_member("status", obj, obj)
        if declared and not is_subtype(statuses[0], declared):
            call.api.fail(
                f"The status of {obj.type.name} is {declared}, not {statuses[0]}", call.context
            )
    return call.default_return_type


def plugin(version: str) -> type[Plugin]:
    return ModelPlugin
