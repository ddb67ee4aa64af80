---
# The echo is the agent's program under another unit.
- name: Manage the echo
  ansible.builtin.include_role:
    name: vnuioa.vnuioa.vnuioa_agent
    tasks_from: service
  vars:
    __vnuioa_agent_service:
      unit: vnuioa-echo
      key: VNUIOA_ECHO_OPTIONS
      state: "{{ vnuioa_echo_state }}"
      options: "{{ vnuioa_echo_options }}"
      package: "{{ vnuioa_echo_package }}"
      version: "{{ vnuioa_echo_version }}"
