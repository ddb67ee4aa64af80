---
argument_specs:
  main:
    short_description: Run the agent in a guest
    options:
      vnuioa_agent_state:
        description: C(absent) stops the agent, and purges the package unless its other service is in use.
        choices: [present, absent]
        default: present
      vnuioa_agent_options:
        description: What follows C(vnuioa-agent run), such as C(--ports glusterfs).
        default: ""
      vnuioa_agent_package:
        description: The vnuioa-agent .deb or .rpm on the controller. Empty takes the package from the machine's repositories.
        default: ""
      vnuioa_agent_version:
        description: The version to take from the repositories, or C(latest). Empty keeps any that is installed.
        default: ""
