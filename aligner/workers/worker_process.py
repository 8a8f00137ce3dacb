"""The process in which a user's reward function runs. It answers JSON messages on the descriptor that it is given.

A server may start dozens of these, so this module imports neither numpy nor the config.
"""

from multiprocessing.connection import Connection

from aligner.workers.function_input import FunctionInput
from aligner.workers.loaded_function import LoadedFunction
from aligner.workers.user_code import FunctionAddress
from aligner.workers.user_failures import failure_of
from aligner.workers.worker_messages import LoadRequest, ScoreRequest, WorkerReply, receive
from aligner.workers.worker_setup import run_worker, send_reply


def _answer_messages(pipe: Connection) -> None:
    load: LoadRequest = receive(pipe)
    try:
        function = LoadedFunction(load)
    except BaseException as error:
        send_reply(pipe, WorkerReply(failures=[failure_of(error, FunctionAddress.parse(load["function"]))]))
        return
    send_reply(pipe, function.description)
    while True:
        request: ScoreRequest = receive(pipe)
        send_reply(pipe, function.score(FunctionInput(**request["batch"]), request["indices"]))


if __name__ == "__main__":
    run_worker(_answer_messages)
