//! Hosts, placement, the job's state machine and its folder.
