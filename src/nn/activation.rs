//! As `candle_nn::activation`, with kernels for GELU, SiLU and ReLU.

pub use candle_nn::activation::*;

use candle_core::{Module, Result, Tensor};

macro_rules! activations {
    ($($(#[$attribute:meta])* $name:ident $(($parameter:ident))?),+) => {
        /// As `candle_nn::Activation`, whose names it has in code and in configs.
        #[derive(Debug, Clone, Copy, PartialEq, Default, serde::Deserialize, serde::Serialize)]
        #[serde(from = "candle_nn::Activation", into = "candle_nn::Activation")]
        #[non_exhaustive]
        pub enum Activation {
            $(
                #[doc = concat!("As `candle_nn::Activation::", stringify!($name), "`.")]
                $(#[$attribute])*
                $name $((activations!(@type $parameter)))?
            ),+
        }

        impl From<candle_nn::Activation> for Activation {
            fn from(activation: candle_nn::Activation) -> Self {
                match activation {
                    $(candle_nn::Activation::$name $(($parameter))? => Self::$name $(($parameter))?),+
                }
            }
        }

        impl From<Activation> for candle_nn::Activation {
            fn from(activation: Activation) -> Self {
                match activation {
                    $(Activation::$name $(($parameter))? => Self::$name $(($parameter))?),+
                }
            }
        }
    };
    (@type $parameter:ident) => { f64 };
}
activations!(
    #[default]
    Gelu,
    NewGelu,
    Relu,
    Relu2,
    Relu6,
    Silu,
    Sigmoid,
    HardSigmoid,
    Swiglu,
    Swish,
    Mish,
    HardSwish,
    GeluPytorchTanh,
    Elu(alpha),
    LeakyRelu(slope)
);

impl Module for Activation {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        super::profile::operator("activations", x, || {
            crate::ops::fused::activate((*self).into(), x, None)
        })
    }
}
