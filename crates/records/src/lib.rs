//! TFRecord files, tf.train.Example, shard indexes and manifests.
