# Sourced from the checkout's root. It makes a new workspace of this project and the ResNet example, and enters it.

checkout=$PWD
export CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-$checkout/target}"
# Outside the checkout, whose own workspace it must not join.
project="${TMPDIR:-/tmp}/candle-sparse-stock-$UID"
rm -rf "$project"
mkdir -p "$project"
cp -a tests/stock examples/resnet Cargo.lock rustfmt.toml "$project"
cd "$project"
cat >Cargo.toml <<TOML
[workspace]
members = ["*"]
resolver = "3"

# The models only call into other crates, and optimising all of them takes minutes.
[profile.release.package.candle-transformers]
opt-level = 0
TOML
