---
- name: Read the host
  ansible.builtin.import_tasks: read.yml

- name: Refuse a host that could not be rolled back
  ansible.builtin.fail:
    msg: >-
      Version {{ __vnuioa_hypervisor_found.version }} is neither in this host's repositories nor kept from an earlier run.
      Roll its package file out first, or set vnuioa_hypervisor_require_way_back to false.
  when:
    - vnuioa_hypervisor_require_way_back | bool and not __vnuioa_hypervisor_found.way_back and not __vnuioa_hypervisor_skip
    - __vnuioa_hypervisor_other_file if vnuioa_hypervisor_package else __vnuioa_hypervisor_other_version
  vars:
    __vnuioa_hypervisor_other_file: >-
      {{ vnuioa_hypervisor_package | basename is not search('[_-]' ~ __vnuioa_hypervisor_found.version | regex_escape ~ '[_.][a-z]') }}
    __vnuioa_hypervisor_other_version: >-
      {{ vnuioa_hypervisor_version != __vnuioa_hypervisor_found.version if vnuioa_hypervisor_version else __vnuioa_hypervisor_upgrading }}

- name: Select the host
  ansible.builtin.group_by:
    key: vnuioa_selected
  changed_when: false
  when: not __vnuioa_hypervisor_skip
