"""A worker's line to the front process."""

import itertools
import os
import queue
import socket
import threading
from typing import Any, NoReturn

from tensorwire_server.worker import channel
from tensorwire_server.worker.messages import Answer, Dying, Question
from tensorwire_shared.places import Place


class Front:
    def __init__(self, sock: socket.socket) -> None:
        self.inbox: queue.SimpleQueue[tuple[Any, int | None]] = queue.SimpleQueue()
        self._socket, self._sending = sock, threading.Lock()
        self._serials = itertools.count()
        self._answers: dict[int, queue.SimpleQueue[Any]] = {}
        threading.Thread(target=self._listen, name="front", daemon=True).start()

    def tell(self, message: Any) -> None:
        with self._sending:
            channel.send(self._socket, message)

    def ask(self, message: Any) -> Any:
        serial = next(self._serials)
        answer = self._answers[serial] = queue.SimpleQueue()
        self.tell(Question(serial, message))
        return answer.get()

    def die(self, cause: str, device: Place | None = None) -> NoReturn:
        try:
            self.tell(Dying(cause, device))
        finally:
            os._exit(1)

    def _listen(self) -> None:
        try:
            while True:
                message, descriptor = channel.receive(self._socket)
                if isinstance(message, Answer):
                    self._answers.pop(message.serial).put(message.value)
                else:
                    self.inbox.put((message, descriptor))
        except MemoryError:
            self.die("it ran out of memory")
        finally:
            os._exit(0)
