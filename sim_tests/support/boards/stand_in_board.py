"""A board in plain Python, for a bitstream whose RTL is no longer at hand. Its line loses nothing."""

import numpy as np

from convloom.boards.link.protocol import FRAME_BEATS, POSITION_BITS, Command, Report, Request
from convloom.hw.ports import Status
from convloom.serial_link.wire import DELIMITER, decode_frame, encode_frame


class StandInBoard:
    """The far end of a virtual port. It has no flash, and keeps the beats of each Program that it is sent.

    `answer(program, beats)` is given the input so far. For a whole sample, it gives the output beats.
    """

    def __init__(self, design_id, answer):
        self.seconds = 0.0
        self.programs = []
        self._design_id = design_id
        self._answer = answer
        self._session = 0

    def exchange(self, sent):
        self.seconds += 1e-3
        for frame in filter(None, sent.split(DELIMITER)):
            self._take(*decode_frame(Request, frame))
        payload = np.array(self._output[self._reported :][:FRAME_BEATS], "<u4")
        header = {
            "session": self._session,
            "tag": self._tag,
            "status": self._status,
            "position": self._reported % 2**POSITION_BITS,
            "received": self._received % 2**POSITION_BITS,
            "consumed": self._received % 2**POSITION_BITS,
            "design_id": self._design_id,
        }
        self._reported += len(payload)
        return encode_frame(Report.const(header), payload.tobytes())

    def _take(self, request, payload):
        if request.session != self._session or request.command == Command.RESET:
            self._session = request.session
            self._status = Status.EMPTY
            self._received = 0
            self._reported = 0
            self._input = []
            self._output = []
        self._tag = request.tag
        for beat in np.frombuffer(payload, "<u4").tolist():
            self._received += 1
            if request.command == Command.COUNTER:
                self._output.append(0)
            elif request.command == Command.PROGRAM:
                if self._status == Status.EMPTY:
                    self.programs.append([])
                self._status = Status.READY
                self.programs[-1].append(beat)
            else:
                self._input.append(beat)
                if answer := self._answer(self.programs[-1], self._input):
                    self._output += answer
                    self._input = []
