//! The wire messages of coord and their conversions.
