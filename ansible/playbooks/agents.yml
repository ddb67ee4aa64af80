---
- name: Run the echo on the storage servers
  hosts: vnuioa_storage
  gather_facts: false
  become: true
  roles:
    - vnuioa.vnuioa.vnuioa_echo

- name: Run the agent in the guests
  hosts: vnuioa_guests
  gather_facts: false
  become: true
  roles:
    - vnuioa.vnuioa.vnuioa_agent
