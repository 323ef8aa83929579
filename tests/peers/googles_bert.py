"""Google's modeling.py, optimization.py and run_pretraining.py (bert-tensorflow), as a program.

    googles_bert.py CONFIG PREFIX [RECORDS STEPS WARMUP RATE RESULT]

writes a checkpoint at PREFIX. With the other arguments it then trains from it, each step on all the
records, and writes the losses, an evaluation and the weights into RESULT (.npz). Without them every
weight is a pattern that a test can compute. TensorFlow 2 has dropped the two layers below.
"""

import sys
import types

import numpy as np
import tensorflow.compat.v1 as tf


def dense(inputs, units, activation=None, kernel_initializer=None):
    with tf.variable_scope("dense"):
        kernel = tf.get_variable("kernel", [inputs.shape[-1], units], None, kernel_initializer)
        bias = tf.get_variable("bias", [units], initializer=tf.zeros_initializer())
    outputs = tf.matmul(inputs, kernel) + bias
    return activation(outputs) if activation else outputs


def layer_norm(inputs, begin_norm_axis, begin_params_axis, scope):
    assert begin_norm_axis == begin_params_axis == -1
    with tf.variable_scope(scope or "LayerNorm"):
        beta = tf.get_variable("beta", inputs.shape[-1:], initializer=tf.zeros_initializer())
        gamma = tf.get_variable("gamma", inputs.shape[-1:], initializer=tf.ones_initializer())
    mean, variance = tf.nn.moments(inputs, [-1], keep_dims=True)
    return tf.nn.batch_normalization(inputs, mean, variance, beta, gamma, 1e-12)


def build(config, features, steps, warmup, rate):
    """The training operation, and what to record."""
    tf.layers = types.SimpleNamespace(dense=dense)
    layers = types.SimpleNamespace(layer_norm=layer_norm)
    sys.modules["tensorflow.contrib"] = types.SimpleNamespace(layers=layers)
    from bert import modeling, optimization, run_pretraining

    config = modeling.BertConfig.from_json_file(config)
    ids, mask, segments = (features[key] for key in ["input_ids", "input_mask", "segment_ids"])
    model = modeling.BertModel(config, True, ids, mask, segments)
    masked = [features[f"masked_lm_{key}"] for key in ["positions", "ids", "weights"]]
    masked_lm_loss, _, _ = run_pretraining.get_masked_lm_output(
        config, model.get_sequence_output(), model.get_embedding_table(), *masked
    )
    next_sentence_loss, _, _ = run_pretraining.get_next_sentence_output(
        config, model.get_pooled_output(), features["next_sentence_labels"]
    )
    loss = masked_lm_loss + next_sentence_loss
    train = optimization.create_optimizer(loss, rate, steps, warmup, False)
    return train, [loss, masked_lm_loss, next_sentence_loss]


def constant(name, rows):
    return tf.constant(rows, tf.float32 if name.endswith("weights") else tf.int32)


def read_features(path):
    examples = [tf.train.Example.FromString(record) for record in tf.io.tf_record_iterator(path)]
    features = {}
    for name, first in examples[0].features.feature.items():
        kind = first.WhichOneof("kind")
        rows = [list(getattr(each.features.feature[name], kind).value) for each in examples]
        features[name] = constant(name, rows)
    return features


def one_record():
    names = ["input_ids", "input_mask", "segment_ids", "next_sentence_labels"]
    names += [f"masked_lm_{key}" for key in ["positions", "ids", "weights"]]
    return {name: constant(name, [[0]]) for name in names}


def main(config, prefix, records=None, steps="1", warmup="0", rate="0", result=None):
    tf.disable_v2_behavior()
    tf.set_random_seed(1)
    features = read_features(records) if records else one_record()
    train, losses = build(config, features, int(steps), int(warmup), float(rate))
    threads = tf.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=1)
    random = np.random.default_rng(1)
    with tf.Session(config=threads) as session:
        session.run(tf.global_variables_initializer())
        weights = {weight.op.name: weight for weight in tf.trainable_variables()}
        for name, values in session.run(weights).items():
            if records:
                # Biases of zero and gains of one would hide a mix-up.
                values = values + random.normal(0, 0.05, values.shape)
            else:
                values = (np.arange(values.size).reshape(values.shape) % 23 - 11) / 64
            weights[name].load(values, session)
        tf.train.Saver(save_relative_paths=True).save(session, prefix, write_meta_graph=False)
        if records:
            history, counter = [], tf.train.get_global_step()
            for _ in range(int(steps)):
                history.append(session.run(losses))
                # Google's graph reads the step for the rate and increments it, in no fixed order.
                session.run(train, {counter.value(): session.run(counter)})
            np.savez(result, history=history, last=session.run(losses), **session.run(weights))


if __name__ == "__main__":
    main(*sys.argv[1:])
