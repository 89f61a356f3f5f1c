"""Serves registers with pymodbus, then reads and writes them with its client."""

import socket
import threading
import time

from pymodbus.client import ModbusTcpClient
from pymodbus.datastore import ModbusSequentialDataBlock, ModbusServerContext, ModbusSlaveContext
from pymodbus.server import StartTcpServer

unit = ModbusSlaveContext(
    hr=ModbusSequentialDataBlock(0, [215, 0, 65535, 1013]),
    ir=ModbusSequentialDataBlock(0, [7, 40000]),
    zero_mode=True,
)
server = {"context": ModbusServerContext(slaves=unit, single=True), "address": ("127.0.0.1", 502)}
threading.Thread(target=StartTcpServer, kwargs=server, daemon=True).start()
for _ in range(200):
    with socket.socket() as probe:
        if probe.connect_ex(server["address"]) == 0:
            break
    time.sleep(0.05)

client = ModbusTcpClient("127.0.0.1")
client.read_holding_registers(0, 4, slave=1)
client.write_registers(1, [99], slave=1)
client.read_holding_registers(1, 1, slave=1)
client.read_input_registers(0, 2, slave=1)
client.close()
