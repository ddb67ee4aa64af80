---
# Once for all: each host asking about every other would take minutes in a large batch.
- name: Gather the batch's troubles
  ansible.builtin.set_fact:
    __vnuioa_hypervisor_troubles: >-
      {{ __vnuioa_hypervisor_batch | zip(__vnuioa_hypervisor_batch | map('extract', hostvars, '__vnuioa_hypervisor_trouble'))
         | selectattr(1) | map('join', ': ') | list }}
  run_once: true # noqa: run-once[task]
