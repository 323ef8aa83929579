//! Keys, mutual TLS and checksummed transfers.
