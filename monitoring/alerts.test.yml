# Run with `promtool test rules alerts.test.yml`. Only the host called "bad" may raise an alert.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: a file that is no longer written, and a port that has closed
    interval: 1m
    input_series:
      - {series: 'vnuioa_last_tick_timestamp_seconds{instance="bad", job="file"}', values: 0+60x10 600x50}
      - {series: 'vnuioa_last_tick_timestamp_seconds{instance="bad", job="port"}', values: 0+60x10 stale}
      - {series: 'vnuioa_last_tick_timestamp_seconds{instance="good"}', values: 0+60x60}
    alert_rule_test:
      - {alertname: VnuioaNotTicking, eval_time: 15m, exp_alerts: []}
      - alertname: VnuioaNotTicking
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, job: file}
            exp_annotations: {summary: "vNUIOA on bad has stopped, hangs or cannot be scraped"}
          - exp_labels: {severity: warning, instance: bad, job: port}
            exp_annotations: {summary: "vNUIOA on bad has stopped, hangs or cannot be scraped"}

  - name: remote I/O, but not of a quiet or a local guest
    interval: 1m
    input_series:
      - {series: 'vnuioa_guest_io_events_per_second{instance="bad", name="fw"}', values: 9000x40}
      - {series: 'vnuioa_guest_remote_io_events_per_second{instance="bad", name="fw"}', values: 4500x40}
      - {series: 'vnuioa_guest_io_intensive{instance="bad", name="fw"}', values: 1x40}
      - {series: 'vnuioa_guest_io_events_per_second{instance="good", name="quiet"}', values: 10x40}
      - {series: 'vnuioa_guest_remote_io_events_per_second{instance="good", name="quiet"}', values: 10x40}
      - {series: 'vnuioa_guest_io_intensive{instance="good", name="quiet"}', values: 0x40}
      - {series: 'vnuioa_guest_io_events_per_second{instance="good", name="local"}', values: 9000x40}
      - {series: 'vnuioa_guest_remote_io_events_per_second{instance="good", name="local"}', values: 900x40}
      - {series: 'vnuioa_guest_io_intensive{instance="good", name="local"}', values: 1x40}
    alert_rule_test:
      - {alertname: VnuioaGuestIoRemote, eval_time: 20m, exp_alerts: []}
      - alertname: VnuioaGuestIoRemote
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: info, instance: bad, name: fw}
            exp_annotations: {summary: fw on bad does 50% of its I/O across nodes}

  - name: a pending action, but not where the mode forbids it
    interval: 1m
    input_series:
      - {series: 'vnuioa_info{instance="bad", mode="active"}', values: 1x70}
      - {series: 'vnuioa_guest_action_pending{instance="bad", name="fw"}', values: 1x70}
      - {series: 'vnuioa_guest_action_pending{instance="bad", name="placed"}', values: 1x5 0x65}
      - {series: 'vnuioa_info{instance="good", mode="observe"}', values: 1x70}
      - {series: 'vnuioa_guest_action_pending{instance="good", name="fw"}', values: 1x70}
    alert_rule_test:
      - {alertname: VnuioaActionStuck, eval_time: 50m, exp_alerts: []}
      - alertname: VnuioaActionStuck
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, name: fw}
            exp_annotations: {summary: fw on bad has waited an hour to be placed}

  - name: three failures, but not two, nor interruptions
    interval: 1m
    input_series:
      - {series: 'vnuioa_actions_total{instance="bad", kind="pin", result="failed"}', values: 0x30 1 2 3x120}
      - {series: 'vnuioa_actions_total{instance="good", kind="pin", result="failed"}', values: 0x30 1 2x120}
      - {series: 'vnuioa_actions_total{instance="good", kind="pin", result="interrupted"}', values: 0+1x150}
    alert_rule_test:
      - alertname: VnuioaActionsFailing
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, kind: pin, result: failed}
            exp_annotations: {summary: pin keeps failing on bad}
      - {alertname: VnuioaActionsFailing, eval_time: 2h, exp_alerts: []}

  - name: two reverts, but not one
    interval: 1m
    input_series:
      - {series: 'vnuioa_reverted_moves_total{instance="bad"}', values: 0x10 1x40 2x20}
      - {series: 'vnuioa_reverted_moves_total{instance="good"}', values: 0x10 1x60}
    alert_rule_test:
      - {alertname: VnuioaMovesHarmful, eval_time: 40m, exp_alerts: []}
      - alertname: VnuioaMovesHarmful
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations: {summary: Several moves on bad did harm and were reverted}

  - name: a crowded node, but not a host that is full
    interval: 1m
    input_series:
      - {series: 'vnuioa_overload_threshold_ratio{instance="bad"}', values: 0.8x40}
      - {series: 'vnuioa_node_cpu_busy_ratio{instance="bad", node="0"}', values: 0.2x40}
      - {series: 'vnuioa_node_cpu_busy_ratio{instance="bad", node="1"}', values: 0.9x40}
      - {series: 'vnuioa_overload_threshold_ratio{instance="good"}', values: 0.8x40}
      - {series: 'vnuioa_node_cpu_busy_ratio{instance="good", node="0"}', values: 0.85x40}
      - {series: 'vnuioa_node_cpu_busy_ratio{instance="good", node="1"}', values: 0.9x40}
    alert_rule_test:
      - {alertname: VnuioaNodeCrowded, eval_time: 20m, exp_alerts: []}
      - alertname: VnuioaNodeCrowded
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, node: "1"}
            exp_annotations: {summary: Node 1 of bad is overloaded while another is half idle}

  - name: a device without a node, but not an unused one, nor on a host with one node
    interval: 1m
    input_series:
      - {series: 'vnuioa_node_cpus{instance="bad", node="0"}', values: 16x40}
      - {series: 'vnuioa_node_cpus{instance="bad", node="1"}', values: 16x40}
      - {series: 'vnuioa_device_info{instance="bad", device="eth0"}', values: 1x40}
      - {series: 'vnuioa_device_io_events_per_second{instance="bad", device="eth0"}', values: 900x40}
      - {series: 'vnuioa_device_info{instance="bad", device="known", node="1"}', values: 1x40}
      - {series: 'vnuioa_device_io_events_per_second{instance="bad", device="known"}', values: 900x40}
      - {series: 'vnuioa_device_info{instance="bad", device="unused"}', values: 1x40}
      - {series: 'vnuioa_node_cpus{instance="good", node="0"}', values: 16x40}
      - {series: 'vnuioa_device_info{instance="good", device="eth0"}', values: 1x40}
      - {series: 'vnuioa_device_io_events_per_second{instance="good", device="eth0"}', values: 900x40}
    alert_rule_test:
      - {alertname: VnuioaDeviceNodeUnknown, eval_time: 20m, exp_alerts: []}
      - alertname: VnuioaDeviceNodeUnknown
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: info, instance: bad, device: eth0}
            exp_annotations: {summary: "Guests on bad use eth0, whose node is unknown"}

  - name: a saturated drive that guests share, but not one guest's own, nor a shared one at ease
    interval: 1m
    input_series:
      - {series: 'vnuioa_drive_saturated{instance="bad", drive="shared"}', values: 1x40}
      - {series: 'vnuioa_guest_disk_requests_per_second{instance="bad", drive="shared", uuid="a", volume="x"}', values: 90x40}
      - {series: 'vnuioa_guest_disk_requests_per_second{instance="bad", drive="shared", uuid="b", volume="y"}', values: 90x40}
      - {series: 'vnuioa_drive_saturated{instance="bad", drive="own"}', values: 1x40}
      - {series: 'vnuioa_guest_disk_requests_per_second{instance="bad", drive="own", uuid="a", volume="x"}', values: 90x40}
      - {series: 'vnuioa_guest_disk_requests_per_second{instance="bad", drive="own", uuid="a", volume="y"}', values: 90x40}
      - {series: 'vnuioa_drive_saturated{instance="bad", drive="calm"}', values: 0x40}
      - {series: 'vnuioa_guest_disk_requests_per_second{instance="bad", drive="calm", uuid="a", volume="x"}', values: 90x40}
      - {series: 'vnuioa_guest_disk_requests_per_second{instance="bad", drive="calm", uuid="b", volume="y"}', values: 90x40}
    alert_rule_test:
      - {alertname: VnuioaDriveContended, eval_time: 15m, exp_alerts: []}
      - alertname: VnuioaDriveContended
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, drive: shared}
            exp_annotations: {summary: "Guests on bad queue for shared, which is saturated"}
