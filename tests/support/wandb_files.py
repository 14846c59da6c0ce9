"""Reads what the W&B client wrote offline."""

import json
import struct
import zlib

from wandb.proto.wandb_internal_pb2 import Record


def wandb_records(path):
    """An offline run's file has LevelDB blocks of 32 KiB, after a header of 7 bytes."""
    data, place, record = path.read_bytes(), 7, b""
    while place + 7 <= len(data):
        if 32768 - place % 32768 < 7:
            place += 32768 - place % 32768
            continue
        checksum, length, kind = struct.unpack_from("<IHB", data, place)
        part, place = data[place + 7 : place + 7 + length], place + 7 + length
        assert checksum == zlib.crc32(bytes([kind]) + part)
        record += part
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""


def wandb_steps(path):
    rows = (record.history.item for record in wandb_records(path))
    return [{item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row} for row in rows if row]


def wandb_alerts(run):
    files = sorted(run.glob("wandb/*offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime)
    return [record.alert for file in files for record in wandb_records(file) if record.HasField("alert")]
