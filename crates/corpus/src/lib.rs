//! Text to documents, tokens and training examples.
