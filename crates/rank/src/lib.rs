//! The rank process, which joins the trainer to its worker.
