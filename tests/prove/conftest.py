import json

import pytest

from moepad.preflight.inputs.command import read_command
from moepad.prove import run
from moepad.prove.request import make_request


@pytest.fixture
def measure(cpu_host, tmp_path):
    def measure(*models, env=None, deadline=200, host=cpu_host):
        requests = []
        for table, flags in models:
            (tmp_path / "config.json").write_text(json.dumps(table))
            requests.append(make_request(read_command(tmp_path, flags, {})))
        sides = run.measure_all(host, requests, env or {}, deadline, worker="rank_prove:work")
        assert {side.contents.problem for side in sides} == {""}
        return [side.by_name() for side in sides]

    return measure
