---
# A host that fails or becomes unreachable drops out of ansible_play_batch, and must still count.
- name: Note who is in the batch
  ansible.builtin.set_fact:
    __vnuioa_hypervisor_batch: "{{ ansible_play_batch }}"
    __vnuioa_hypervisor_trouble: it could not be reached
    __vnuioa_hypervisor_changed: false

- name: Read what a rollback returns to
  ansible.builtin.import_tasks: read.yml

- name: Change the batch
  block:
    - name: Install or upgrade
      ansible.builtin.import_tasks: change.yml

    - name: Note the success
      ansible.builtin.set_fact:
        __vnuioa_hypervisor_trouble: ""
  rescue:
    - name: Note the failure
      ansible.builtin.import_tasks: note_failure.yml

- name: See whether every host took the change
  ansible.builtin.import_tasks: gather_troubles.yml

- name: Judge the batch
  ansible.builtin.include_tasks: judge.yml
  when: not ansible_check_mode and not __vnuioa_hypervisor_troubles

- name: See whether every host is healthy
  ansible.builtin.import_tasks: gather_troubles.yml

- name: Roll the whole batch back
  ansible.builtin.include_tasks: roll_back.yml
  when: not ansible_check_mode and __vnuioa_hypervisor_troubles | length > 0

# Ansible starts no further batch once every host of one has failed.
- name: Stop
  ansible.builtin.fail:
    msg: >-
      Stopped{{ '' if ansible_check_mode else ', and rolled ' ~ inventory_hostname ~ ' back' }}.
      {{ __vnuioa_hypervisor_troubles | join('. ') }}
  when: __vnuioa_hypervisor_troubles | length > 0
