"""Protobuf message classes for `tf.train.Example`, built at run time so that TensorFlow is not needed."""

from functools import cache
from types import SimpleNamespace

# Each message's fields, numbered from 1, as "name:type". `*` marks a repeated field, and `|` a oneof member.
_MESSAGE_FIELDS = {
    "Example": "features:Features feature_lists:bytes",
    "Features": "feature:*Entry",
    "Entry": "key:string value:Feature",
    "Feature": "bytes_list:|BytesList float_list:|FloatList int64_list:|Int64List",
    "BytesList": "value:*bytes",
    "FloatList": "value:*float",
    "Int64List": "value:*int64",
}


@cache
def build_message_classes() -> SimpleNamespace:
    """Return a namespace of the classes in `_MESSAGE_FIELDS`, and protobuf's `UnknownFieldSet`."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, unknown_fields

    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for message_name, field_specs in _MESSAGE_FIELDS.items():
        message = file.message_type.add(name=message_name)
        for field_number, field_spec in enumerate(field_specs.split(), 1):
            field_name, type_spec = field_spec.split(":")
            field = message.field.add(name=field_name, number=field_number)
            field.label = field.LABEL_REPEATED if "*" in type_spec else field.LABEL_OPTIONAL
            if "|" in type_spec:
                field.oneof_index = 0
            type_name = type_spec.lstrip("*|")
            if type_name in _MESSAGE_FIELDS:
                field.type = field.TYPE_MESSAGE
                field.type_name = f".{type_name}"
            else:
                field.type = getattr(field, f"TYPE_{type_name.upper()}")
        if "|" in field_specs:
            message.oneof_decl.add(name="kind")
    classes = message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
    return SimpleNamespace(**classes, UnknownFieldSet=unknown_fields.UnknownFieldSet)
