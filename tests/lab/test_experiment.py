"""An experiment on a real guest, and the reports that are made from the lab's recording."""

import json

import pytest

from testbed.browser import Document
from testbed.playbooks import plugin
from testbed.waiting import wait_for

ALL, LOG = {0, 1, 2, 3}, "/tmp/experiment.log"
SHORT = "experiment web --yes --period 11s --settle 2s"
LEFT = "find /run/vnuioa/experiment /var/lib/vnuioa/journal -name '*.json'; pgrep -f '[p]age_mover' || true"


@pytest.mark.parametrize("signal", ["KILL", "INT"])
def test_killed_midway_it_leaves_nothing_behind(lab, vnuioa, web, no_balancing, signal):
    vnuioa.configure(io_threshold=5)
    xml = web.virsh("dumpxml").stdout
    with web.pings():
        pid = lab.spawn(f"env --default-signal=INT vnuioa {SHORT}", LOG)

        def log():
            return lab.out(f"cat {LOG}")

        wait_for(lambda: web.masks() == {frozenset(lab.cpus(1))} and web.share_on(1) > 0.9, log, 150, 0.5)
        lab.run(f"kill -{signal} {pid}")
        wait_for(lambda: not lab.alive(pid) and not lab.out(LEFT), lambda: f"{lab.out(LEFT)}\n{log()}", 120, 1)
    assert (web.masks(), web.share_on(0) > 0.9) == ({frozenset(ALL)}, True), log()
    assert web.virsh("dumpxml").stdout == xml
    wait_for(lambda: not lab.succeeds("pgrep -f '[r]elease-holds'"), "the guardian to end", 60)


def test_beside_the_daemon_it_gives_a_verdict_that_the_reports_show(lab, vnuioa, web, no_balancing):
    with web.pings():
        vnuioa.configure(io_threshold=5, mode="observe")
        vnuioa.start()
        vnuioa.wait_ticks(5)
        (observed,) = vnuioa.json(f"{SHORT} --blocks 1", timeout=400)["vms"]
        assert (observed["blocks"], web.masks(), web.share_on(0) > 0.9) == (1, {frozenset(ALL)}, True)
        vnuioa.stop()

        vnuioa.configure(io_threshold=5, mode="off")
        refused = vnuioa(SHORT, check=False)
        assert (refused.returncode, "mode is off" in refused.stderr, web.masks()) == (1, True, {frozenset(ALL)})

        vnuioa.configure(io_threshold=5)
        vnuioa.start()
        vnuioa.wait_for_log("the move is kept")
        (result,) = vnuioa.json(f"{SHORT} --blocks 4", timeout=400)["vms"]
        print(result)
        assert (result["blocks"], "memory on node 1 against node 0" in result["compared"]) == (4, True)
        assert result["interval"][0] <= result["gain"] <= result["interval"][1]
        assert web.share_on(1) > 0.9
        vnuioa.wait_for(lambda: web.runs_on(lab.cpus(1)), "web to be at home")
        vnuioa.stop()

    report = vnuioa.json("report --html /tmp/report.html")
    before, after = (report[side]["remote_events"] / report[side]["events"] for side in ("before", "after"))
    assert before > after
    assert (report["vms"][0]["change"], report["experiment"]["vms"][0]["name"]) == ("", "web")
    fleet = plugin("filter.survey_files").survey_files({"lab0": {"recording": report}})
    assert json.loads(fleet["survey.json"])["hosts"][0]["experiment"] != "not measured"
    for page in map(Document, (lab.out("cat /tmp/report.html"), fleet["survey.html"])):
        assert ("web" in page.texts, "rect" in page.tags) == (True, True)
