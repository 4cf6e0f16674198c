"""An engine on several devices: a process for each, all running one step loop on one stream of messages."""
