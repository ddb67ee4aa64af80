---
argument_specs:
  main:
    short_description: Run the echo on a storage server
    options:
      vnuioa_echo_state:
        description: C(absent) stops the echo, and purges the package unless its other service is in use.
        choices: [present, absent]
        default: present
      vnuioa_echo_options:
        description: What follows C(vnuioa-agent echo), such as C(--ports 24007).
        default: ""
      vnuioa_echo_package:
        description: The vnuioa-agent .deb or .rpm on the controller. Empty takes the package from the machine's repositories.
        default: ""
      vnuioa_echo_version:
        description: The version to take from the repositories, or C(latest). Empty keeps any that is installed.
        default: ""
