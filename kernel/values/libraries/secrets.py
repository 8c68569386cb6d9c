"""Pydantic's `SecretStr`, `SecretBytes` and `Secret`."""

from foldline.kernel.values.libraries import Converter, package_of
from foldline.kernel.values.placeholders import Secret


def converter_for(cls: type) -> Converter | None:
    if not any(package_of(base) == "pydantic" and "get_secret_value" in vars(base) for base in cls.__mro__):
        return None
    return lambda value: Secret(value.get_secret_value()), lambda secret: cls(secret.value)
