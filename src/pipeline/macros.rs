//! The accessors of this module's opaque structs.

/// A struct of settings whose fields are unset at first, with a method that sets each.
macro_rules! settings {
    ($(#[$about:meta])* pub struct $name:ident {
        $($(#[$doc:meta])* $setter:ident => $field:ident: $kind:ty,)*
        $(.. $($other:ident: $other_kind:ty,)*)?
    }) => {
        $(#[$about])*
        #[derive(Debug, Clone, Default)]
        pub struct $name {
            $(pub(super) $field: Option<$kind>,)*
            $($(pub(super) $other: $other_kind,)*)?
        }

        impl $name {$(
            $(#[$doc])*
            pub fn $setter(self, $field: impl Into<Option<$kind>>) -> Self {
                Self { $field: $field.into(), ..self }
            }
        )*}
    };
}

/// A struct of results, with a method that gives each field. It serialises under the same names.
macro_rules! results {
    ($(#[$about:meta])* pub struct $name:ident { $($(#[$doc:meta])* $field:ident: $kind:ty,)* }) => {
        $(#[$about])*
        #[derive(Debug, Clone, serde::Serialize)]
        pub struct $name {
            $(pub(super) $field: $kind,)*
        }

        impl $name {$(
            $(#[$doc])*
            pub fn $field(&self) -> $kind {
                Clone::clone(&self.$field)
            }
        )*}
    };
}

pub(super) use {results, settings};
