// The kinds are numbered as in `kernel.rs`.

// The built-in `tanh` overflows on some drivers, so it is made of this too.
fn logistic(x: f32) -> f32 {
    let small = exp(-abs(x));
    return select(small, 1.0, x >= 0.0) / (1.0 + small);
}

// The value and the slope.
fn activate(kind: u32, x: f32) -> vec2f {
    switch kind {
        case 1u: {
            // Abramowitz and Stegun's 7.1.26, which is within 1.5e-7 of erf.
            let t = 1.0 / (1.0 + 0.23164189 * abs(x));
            let bell = exp(-0.5 * x * x);
            let series = 1.421413741 + t * (-1.453152027 + t * 1.061405429);
            let tail = 0.5 * bell * t * (0.254829592 + t * (-0.284496736 + t * series));
            let below = select(tail, 1.0 - tail, x >= 0.0);
            return vec2f(x * below, below + x * 0.39894228 * bell);
        }
        case 2u: {
            let below = logistic(1.59576912 * (x + 0.044715 * x * x * x));
            let inner_slope = 1.59576912 * (1.0 + 0.134145 * x * x);
            return vec2f(x * below, below + x * below * (1.0 - below) * inner_slope);
        }
        case 3u: {
            return select(vec2f(x, 1.0), vec2f(), x <= 0.0);
        }
        case 4u: {
            let value = 2.0 * logistic(2.0 * x) - 1.0;
            return vec2f(value, 1.0 - value * value);
        }
        default: {
            let below = logistic(x);
            return vec2f(x * below, below * (1.0 + x * (1.0 - below)));
        }
    }
}
