"""Writes payloads into a directory with encoders that share nothing with the agent's decoders."""

import json
import pathlib
import subprocess
import sys

import cbor2

directory = pathlib.Path(sys.argv[1])
(directory / "senml.json").write_text(
    json.dumps([{"bn": "probe:", "bt": 1.7e9, "bv": 20, "n": "t", "u": "Cel", "v": 1.5}, {"n": "rh", "t": 5, "v": 24}])
)
(directory / "senml.cbor").write_bytes(
    cbor2.dumps([{-2: "probe:", -3: 1.7e9, 0: "t", 1: "Cel", 2: -3.25}, {0: "state", 3: "17"}], canonical=True)
)
(directory / "nested.cbor").write_bytes(cbor2.dumps({"air": {"co2": 612, "open": True}, "level": -7}))

(directory / "sparkplug.proto").write_text("""
syntax = "proto2";
message Payload { optional uint64 timestamp = 1; repeated Metric metrics = 2; optional uint64 seq = 3; }
message Metric {
  optional string name = 1; optional uint64 alias = 2; optional uint64 timestamp = 3; optional uint32 datatype = 4;
  optional bool is_historical = 5;
  oneof value { uint32 int_value = 10; float float_value = 12; double double_value = 13; bool boolean_value = 14; }
}
""")
messages = {
    "birth": """timestamp: 1 seq: 0
        metrics { name: "flow" alias: 1 datatype: 10 double_value: 12.125 }
        metrics { name: "offset" alias: 2 datatype: 3 int_value: 4294967291 }
        metrics { name: "running" alias: 3 datatype: 11 boolean_value: true }""",
    "data": """seq: 1
        metrics { alias: 2 int_value: 4294967290 }
        metrics { alias: 1 double_value: 2.5 is_historical: true }
        metrics { alias: 1 double_value: 13.5 }""",
}
for name, text in messages.items():
    command = ["protoc", "--encode=Payload", "sparkplug.proto"]
    (directory / name).write_bytes(subprocess.check_output(command, input=text.encode(), cwd=directory))
