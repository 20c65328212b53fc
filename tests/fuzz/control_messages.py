"""Every message on either of the sidecar's sockets gets an answer, and the sidecar goes on serving."""

import os
import socket
from contextlib import ExitStack

import msgpack
import zmq

from kt_service.checkpoint.selection import open_experts
from kt_service.common.memory_file import new_memory_file
from kt_service.common.settings import Settings
from kt_service.sidecar import protocol
from kt_service.sidecar.address import control_endpoint, listening, private_address
from kt_service.sidecar.service import Service
from kt_service.sidecar.startup import load
from tests.fuzz.mutations import damaged_bytes, damaged_tree
from tests.fuzz.samples import memory_file, packed_adapter, write_model

QUESTIONS = [{"op": "model"}, {"op": "describe"}, {"op": "stats"}]
ATTACH = protocol.Attach(4)._asdict()
CHANGES = [{"op": "add_adapter"}, {"op": "remove_adapter", "adapter": 1}]


def damaged(rng, fields):
    message = protocol.encode(**fields)
    if rng.random() < 0.3:
        message = damaged_bytes(rng, message)
    else:
        tree = damaged_tree(rng, rng.choice([fields, fields, msgpack.unpackb(message)]))
        try:
            message = msgpack.packb({"version": protocol.VERSION} | tree if isinstance(tree, dict) else tree)
        except OverflowError:
            return damaged(rng, fields)
    return message[: protocol.MAX_MESSAGE_BYTES] or b"\xc0"  # an empty one would mean the end


class Target:
    def __init__(self, folder):
        self._resources, self._address = ExitStack(), private_address()
        settings = Settings(model=str(write_model(folder / "model")), kt_cpuinfer=1)
        experts = open_experts(settings, folder / "model")
        self._adapter = packed_adapter(experts.layout, 4)
        self._service = Service(self._address, self._resources.enter_context(listening(self._address)))
        self._service.start()
        self._service.offer(load(settings, experts, new_memory_file("test")))
        self._control = zmq.Context.instance().socket(zmq.REQ)
        self._control.rcvtimeo = 1000 * protocol.LOADING_ANSWER_SECONDS
        self._control.connect(control_endpoint(self._address))
        self._description = self._ask(protocol.encode(op="describe"))
        connection, attachment = protocol.attach(self._address, protocol.Attach(**ATTACH))
        self._resources.enter_context(connection)
        self._mailbox_bytes = os.fstat(attachment.mailbox).st_size

    def case(self, rng):
        if rng.random() < 0.3:
            answer = self._ask(damaged(rng, rng.choice(QUESTIONS)))
        else:
            with protocol.connect(self._address) as connection, memory_file(self._adapter, is_sealed=True) as adapter:
                answer = self._converse(rng, connection, adapter)
        assert self._ask(protocol.encode(op="describe")) == self._description
        assert len(os.listdir("/proc/self/fd")) < 200, "descriptors leak"
        assert answer.get("error") != "", "a refusal must say why"
        return "refused" if "error" in answer else "answered"

    def _ask(self, message):
        self._control.send(message)
        return protocol.decode(self._control.recv())

    def _converse(self, rng, connection, adapter):
        def exchange(message, descriptors):
            socket.send_fds(connection, [message], descriptors)
            answer, received, _, _ = socket.recv_fds(connection, protocol.MAX_MESSAGE_BYTES, 8)
            for descriptor in received:
                os.close(descriptor)
            return protocol.decode(answer)

        with ExitStack() as files:
            descriptors = [self._some_file(rng, files, adapter) for _ in range(rng.choice([0, 1, 1, 1, 3]))]
            if rng.random() < 0.4:
                return exchange(rng.choice([damaged(rng, ATTACH), protocol.encode(**ATTACH)]), descriptors)
            assert "error" not in exchange(protocol.encode(**ATTACH), [])
            assert exchange(protocol.encode(op="add_adapter"), [adapter]) == {"adapter": 1}
            return exchange(damaged(rng, rng.choice(CHANGES)), descriptors)

    def _some_file(self, rng, files, adapter):
        """In the place of an adapter, or of the mailbox that a client has kept."""
        data = rng.choice([b"", bytes(self._mailbox_bytes), rng.randbytes(self._mailbox_bytes), bytes(5000)])
        memory = files.enter_context(memory_file(data, is_sealed=rng.random() < 0.7))
        chosen = rng.choice([adapter, memory])
        if rng.random() < 0.6:
            return chosen
        path = rng.choice([os.devnull, f"/proc/self/fd/{chosen}", f"/proc/self/fd/{chosen}"])
        return files.enter_context(open(path, rng.choice(["rb", "ab"]))).fileno()
