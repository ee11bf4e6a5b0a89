//! The whole test suite, as one program: it is linked once, and is one file to take to a GPU.

mod support;
mod tiny;

mod activations;
#[cfg(feature = "cli")]
mod adoption;
mod algebra;
mod balancing;
mod calibration;
mod checkpoints;
#[cfg(feature = "cli")]
mod command;
mod convolutions;
#[cfg(feature = "cli")]
mod embedding;
mod errors;
mod experts;
mod files;
mod folders;
mod fp8;
mod fused;
mod gradients;
#[cfg(feature = "cli")]
mod hub;
mod layer;
mod loading;
mod matrix;
mod models;
mod networks;
mod neurons;
mod parallel;
mod pattern;
mod peers;
#[cfg(feature = "cuda")]
mod plans;
mod products;
mod pruning;
mod quantized;
#[cfg(feature = "cli")]
mod recipes;
#[cfg(feature = "cli")]
mod recover_command;
mod recovery;
#[cfg(feature = "cli")]
mod removal;
#[cfg(feature = "cli")]
mod results;
mod screen;
mod settings;
mod structure;
mod swap;
mod threads;
mod tracked;
mod training;
