"""Reads what the W&B client wrote offline."""

import json
import struct
import zlib

from wandb.proto.wandb_internal_pb2 import Record


def wandb_steps(path):
    """The history in an offline run's file: LevelDB blocks of 32 KiB, after a header of 7 bytes."""
    data, place, record, rows = path.read_bytes(), 7, b"", []
    while place + 7 <= len(data):
        if 32768 - place % 32768 < 7:
            place += 32768 - place % 32768
            continue
        checksum, length, kind = struct.unpack_from("<IHB", data, place)
        part, place = data[place + 7 : place + 7 + length], place + 7 + length
        assert checksum == zlib.crc32(bytes([kind]) + part)
        record += part
        if kind in (1, 4):
            items, record = Record.FromString(record).history.item, b""
            rows += (
                [{item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}]
                if items
                else []
            )
    return rows
