# Prometheus alert rules for vNUIOA. docs/metrics.md says what to do about each.
groups:
  - name: vnuioa
    rules:
      # The range keeps it firing after the series has gone, as it does when the port closes.
      - alert: VnuioaNotTicking
        expr: time() - max_over_time(vnuioa_last_tick_timestamp_seconds[1d]) > 300
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "vNUIOA on {{ $labels.instance }} has stopped, hangs or cannot be scraped"

      # A guest with only its vCPUs, or only its memory, on the wrong node scores 0.5.
      - alert: VnuioaGuestIoRemote
        expr: |
          vnuioa_guest_remote_io_events_per_second / vnuioa_guest_io_events_per_second > 0.4
          and vnuioa_guest_io_intensive == 1
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.name }} on {{ $labels.instance }} does {{ $value | humanizePercentage }} of its I/O across nodes"

      - alert: VnuioaActionStuck
        expr: vnuioa_guest_action_pending == 1 and on (job, instance) vnuioa_info{mode="active"}
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} on {{ $labels.instance }} has waited an hour to be placed"

      - alert: VnuioaActionsFailing
        expr: increase(vnuioa_actions_total{result="failed"}[1h]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kind }} keeps failing on {{ $labels.instance }}"

      - alert: VnuioaMovesHarmful
        expr: increase(vnuioa_reverted_moves_total[6h]) > 1.5
        labels: {severity: warning}
        annotations:
          summary: "Several moves on {{ $labels.instance }} did harm and were reverted"

      - alert: VnuioaNodeCrowded
        expr: |
          avg_over_time(vnuioa_node_cpu_busy_ratio[10m]) > on (job, instance) group_left vnuioa_overload_threshold_ratio
          and on (job, instance)
          min by (job, instance) (avg_over_time(vnuioa_node_cpu_busy_ratio[10m])) < 0.5
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Node {{ $labels.node }} of {{ $labels.instance }} is overloaded while another is half idle"

      - alert: VnuioaDeviceNodeUnknown
        expr: |
          vnuioa_device_info{node=""}
          and on (job, instance, device, kind) vnuioa_device_io_events_per_second
          and on (job, instance) count by (job, instance) (vnuioa_node_cpus) > 1
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Guests on {{ $labels.instance }} use {{ $labels.device }}, whose node is unknown"

      # One guest alone may saturate a drive as it likes.
      - alert: VnuioaDriveContended
        expr: |
          avg_over_time(vnuioa_drive_saturated[10m]) > 0.5
          and on (job, instance, drive)
          count by (job, instance, drive) (
            sum by (job, instance, drive, uuid) (avg_over_time(vnuioa_guest_disk_requests_per_second[10m])) > 1
          ) > 1
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "Guests on {{ $labels.instance }} queue for {{ $labels.drive }}, which is saturated"
