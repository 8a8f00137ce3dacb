"""What happens inside a role's process, from the quick checks to its exit. torch is imported after those checks."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NoReturn

from aligner.config.dotted_keys import get_key, with_key
from aligner.config.required import quick_problems
from aligner.config.run import ProgramConfig, log_dir
from aligner.context import RoleContext
from aligner.errors import Paused, raise_problems
from aligner.launch.addresses import LAUNCH_VARIABLE, Address, address_file, last_port, node_address, publish_address
from aligner.launch.events import WarningForwarder, report_step
from aligner.launch.exits import end_process
from aligner.launch.gate import mark_run_checked, supervised_peers, wait_until_run_is_checked
from aligner.launch.liveness import start_heartbeat
from aligner.launch.placement import node_index, placement_from_launcher, with_launcher_nodes, with_launcher_sizes
from aligner.launch.rank_processes import follow_rank_0, start_ranks
from aligner.launch.role_folder import LOG_DIR_KEY, create_log, space_wait
from aligner.launch.roles import DRIVER, Role, ServerInfo
from aligner.launch.spawn import received_handover
from aligner.launch.stall_monitor import own_monitor
from aligner.launch.start_up import begin_start_up, end_start_up, launch_time, quiet_libraries
from aligner.launch.terminal import protect_output
from aligner.serving.access import TOKEN_VARIABLE, access_token
from aligner.serving.ports import check_access, claim_port, free_port, http_url, local_address
from aligner.signals import on_stop_signal
from aligner.storage.lock import locked


def run_rank_0(role: Role, config: ProgramConfig) -> None:
    """Claim the role's folder and port, start its other ranks, and call its `main`."""
    token = access_token(TOKEN_VARIABLE) if role.server else None
    node = 0 if role.has_ranks else node_index()
    with ExitStack() as stack:
        if role.trains:
            stack.enter_context(locked(log_dir(config), LOG_DIR_KEY))
        if role.server:
            create_log(log_dir(config) / role.server.log_file, config)
            config = stack.enter_context(_claim_address(role.server, config, token, node))
        ranks = stack.enter_context(start_ranks(role, config))
        main = role.load_main()
        if role is not DRIVER:
            wait_until_run_is_checked()
        context = RoleContext(
            ranks,
            node=node,
            launched_at=launch_time(),
            peers=supervised_peers() if role is DRIVER else {},
            on_checked=mark_run_checked,
            on_loaded=end_start_up,
            on_step=report_step,
        )
        main(config, context)


def run_role(
    role: Role, config: ProgramConfig, on_rank_0: Callable[[Role, ProgramConfig], None] = run_rank_0
) -> NoReturn:
    """Every process of a role starts here, whichever rank it is."""
    prepare_process(role)
    try:
        start_heartbeat(config.trainer.stall_seconds)
        if received_handover() is None:  # otherwise its parent watches it
            own_monitor(config.trainer.stall_seconds)
        config = with_launcher_sizes(config) if role.has_ranks else with_launcher_nodes(config)
        raise_problems(quick_problems(config))
        placement = placement_from_launcher()
        if role.has_ranks and placement and placement.rank > 0:
            follow_rank_0(config, placement)
        else:
            on_rank_0(role, config)
    except (Exception, KeyboardInterrupt) as error:
        end_process(error)
    end_process(None)


def prepare_process(role: Role) -> None:
    handover = received_handover()
    if handover and os.getppid() != handover.parent_pid:  # it died before it could take this process with it
        os._exit(1)
    protect_output()
    begin_start_up()
    early_stop = None if role.server else Paused("Stopped before training began. Run the same command to carry on.")
    on_stop_signal(lambda *_: end_process(early_stop))
    logging.getLogger("aligner").addHandler(WarningForwarder())
    quiet_libraries()
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # The roles share cores. With OpenMP's default, an idle thread spins for so long that it slows the other roles.
    os.environ.setdefault("GOMP_SPINCOUNT", "20000")


@contextmanager
def _claim_address(server: ServerInfo, config: ProgramConfig, token: str | None, node: int) -> Iterator[ProgramConfig]:
    """Reserve the server's host and port, and write them to its folder. Yields the config with both filled in."""
    host_key = f"{server.section}.host"
    port_key = f"{server.section}.port"
    host = get_key(config, host_key)
    if host == "auto":
        host = node_address()
    check_access(host, server.section, token, server.needs_token)
    path = address_file(log_dir(config), node)
    count = server.port_count(config)
    # Replicas that are started again take the same ports if they can, since their client may be waiting for them.
    port = get_key(config, port_key) or free_port(host, set(), count, last_port(path) if server.has_replicas else None)
    binds_every_interface = local_address(host) != host
    addresses = Address(node_address() if binds_every_interface else host, port).and_next(count)
    with ExitStack() as claims:
        for address in addresses:
            claims.enter_context(claim_port(host, address.port, server.section))
        urls = [http_url(*address) for address in addresses] if server.has_replicas else None
        space_wait(config).retry(publish_address, path, *addresses[0], os.environ.get(LAUNCH_VARIABLE), urls)
        config = with_key(config, host_key, host)
        yield with_key(config, port_key, port)
