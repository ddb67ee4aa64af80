---
# First, so that the canary is never a host that is skipped or down.
- name: Select the hosts
  hosts: "{{ vnuioa_hosts | default('hypervisors') }}"
  gather_facts: false
  become: true
  tasks:
    - name: Look at each host
      ansible.builtin.import_role:
        name: vnuioa.vnuioa.vnuioa_hypervisor
        tasks_from: select
      vars:
        vnuioa_hypervisor_state: upgraded

- name: Upgrade vNUIOA, canary first and then in batches
  hosts:
    - "{{ vnuioa_hosts | default('hypervisors') }}"
    - "&vnuioa_selected"
  serial: "{{ vnuioa_batches | default([1, 5, '20%']) }}"
  gather_facts: false
  become: true
  tasks:
    - name: Change a batch, or roll it back and stop
      ansible.builtin.import_role:
        name: vnuioa.vnuioa.vnuioa_hypervisor
        tasks_from: batch
      vars:
        vnuioa_hypervisor_state: upgraded
