---
- name: Manage the agent
  ansible.builtin.import_tasks: service.yml
  vars:
    __vnuioa_agent_service:
      unit: vnuioa-agent
      key: VNUIOA_AGENT_OPTIONS
      state: "{{ vnuioa_agent_state }}"
      options: "{{ vnuioa_agent_options }}"
      package: "{{ vnuioa_agent_package }}"
      version: "{{ vnuioa_agent_version }}"
