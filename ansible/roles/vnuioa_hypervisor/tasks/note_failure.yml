---
- name: Note why the host failed
  ansible.builtin.set_fact:
    __vnuioa_hypervisor_trouble: >-
      {{ ansible_failed_task.name }}: {{ ansible_failed_result.stderr | default('') | trim or ansible_failed_result.msg | default('it failed') }}
