"""Rejects the fields of a Caffe message that mscan's engines would otherwise ignore."""

from mscan.prototxt.schema import Message


def check_fields(message: Message, implemented_fields: str) -> None:
    """Raise ``ValueError`` if a field outside ``implemented_fields`` (space-separated) differs from its default."""
    for field, value in message.ListFields():
        if field.name not in implemented_fields.split() and value != field.default_value:
            if field.enum_type:
                raise ValueError(f"{field.name}: {field.enum_type.values_by_number[value].name} is not implemented")
            raise ValueError(f"the field {field.name} is not implemented")
