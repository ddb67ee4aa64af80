"""The installed daemon's metrics."""

FILE = "/run/vnuioa/textfiles/vnuioa.prom"
PORT = 19477
SCRAPE = f"exec 3<>/dev/tcp/127.0.0.1/{PORT}; printf 'GET /metrics HTTP/1.0\\r\\n\\r\\n' >&3; cat <&3"


def test_the_daemon_writes_the_textfile_and_serves_the_port_on_loopback_only(lab, vnuioa, web):
    vnuioa.configure(mode="observe", metrics_file=FILE, metrics_port=PORT)
    vnuioa.start()
    vnuioa.wait_for_log("Serving the metrics")
    listening = [line.split()[3] for line in lab.out("ss -Hltnp").splitlines() if f"pid={vnuioa.pid}," in line]
    assert listening == [f"127.0.0.1:{PORT}"]
    vnuioa.wait_for(lambda: lab.succeeds(f"test -e {FILE}"), "the textfile")
    assert lab.out(f"stat -c %a {FILE}") == "644"
    for page in (lab.out(f"cat {FILE}"), lab.out("bash", stdin=SCRAPE)):
        assert 'vnuioa_device_info{device="pf1",kind="nic",node="1"} 1.0' in page
        assert 'vnuioa_guest_memory_resident_bytes{name="web",node="0",' in page

    vnuioa.stop()
    left = lab.out(f"cat {FILE}")
    assert "vnuioa_last_tick_timestamp_seconds" in left
    assert "vnuioa_guest" not in left
