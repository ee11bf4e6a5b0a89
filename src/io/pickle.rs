//! Finds the tensors in a file from `torch.save`. Candle parses the pickle, and runs none of it. Its
//! own list of tensors is not used, since that leaves out the ones that it cannot read.

use crate::error::{Error, Result, ensure, fail};
use crate::format::checkpoint::Entry;
use candle_core::pickle::{Object, Stack};
use safetensors::Dtype;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;

/// The pickled number with which files from before PyTorch 1.6 start.
const LEGACY_MAGIC: &[u8] = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.";

/// A view of a storage, in elements.
struct View {
    storage: String,
    dtype: Dtype,
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

type Views = Vec<(String, View)>;
/// Where each storage's bytes are.
type Storages = BTreeMap<String, Range<u64>>;

fn damaged(error: impl std::fmt::Display) -> Error {
    Error::new(format!(
        "{}: expected a state dict from torch.save",
        error.to_string().escape_debug()
    ))
}

fn unpickle(reader: &mut impl BufRead) -> Result<Object> {
    let mut stack = Stack::empty();
    stack.read_loop(reader).and_then(|()| stack.finalize()).map_err(damaged)
}

fn view(object: Object) -> Option<View> {
    let (callable, arguments) = object.reduce().ok()?;
    let mut arguments = arguments.tuple().ok()?.into_iter();
    match callable.class().ok()?.1.as_str() {
        "_rebuild_parameter" => return view(arguments.next()?),
        "_rebuild_tensor_v2" => {}
        _ => return None,
    }
    let mut storage = arguments.next()?.persistent_load().ok()?.tuple().ok()?.into_iter().skip(1);
    let dtype = match storage.next()?.class().ok()?.1.strip_suffix("Storage")? {
        "Float" => Dtype::F32,
        "Half" => Dtype::F16,
        "BFloat16" => Dtype::BF16,
        "Double" => Dtype::F64,
        "Long" => Dtype::I64,
        "Int" => Dtype::I32,
        "Short" => Dtype::I16,
        "Char" => Dtype::I8,
        "Byte" => Dtype::U8,
        "Bool" => Dtype::BOOL,
        _ => return None,
    };
    let size = |object: Object| usize::try_from(object.int_or_long().ok()?).ok();
    let sizes =
        |object: Object| object.tuple().ok()?.into_iter().map(size).collect::<Option<Vec<_>>>();
    let (offset, shape, strides) =
        (size(arguments.next()?)?, sizes(arguments.next()?)?, sizes(arguments.next()?)?);
    let storage = storage.next()?.unicode().ok()?;
    (shape.len() == strides.len()).then_some(View { storage, dtype, offset, shape, strides })
}

fn views(state: Object) -> Result<Views> {
    let Object::Dict(items) = state else { return Err(damaged("a pickle of another object")) };
    let named = |(name, value)| match (name, value) {
        (Object::Unicode(name), _) if name == "_metadata" => None,
        (Object::Unicode(name), value) => Some(match view(value) {
            Some(view) => Ok((name, view)),
            None => Err(Error::new(format!(
                "{name:?}: expected a tensor of plain numbers, in a state dict"
            ))),
        }),
        _ => Some(Err(damaged("a key that is no text"))),
    };
    items.into_iter().filter_map(named).collect()
}

fn list_zip(file: BufReader<&File>) -> Result<(Views, Storages)> {
    let mut archive = zip::ZipArchive::new(file).map_err(damaged)?;
    let (mut state, mut storages) = (None, Storages::new());
    for index in 0..archive.len() {
        let mut member = archive.by_index(index).map_err(damaged)?;
        let name = member.name().map_err(damaged)?.into_owned();
        let name = name.split_once('/').map_or("", |(_, inside)| inside);
        if name == "data.pkl" {
            state = Some(unpickle(&mut BufReader::new(member))?);
        } else if name == "byteorder" {
            let mut order = [0; 3];
            member.read_exact(&mut order).map_err(damaged)?;
            ensure!(order != *b"big", "big-endian tensors: expected little-endian ones");
        } else if let (Some(key), Some(start)) = (name.strip_prefix("data/"), member.data_start()) {
            let is_stored = member.compression() == zip::CompressionMethod::Stored;
            ensure!(is_stored, "compressed tensors: expected the archive as torch.save wrote it");
            storages.insert(key.into(), start..start.saturating_add(member.size()));
        }
    }
    Ok((views(state.ok_or_else(|| damaged("no data.pkl"))?)?, storages))
}

/// Two pickles about the machine, the state, its storages' keys, and each storage behind its length.
fn list_legacy(mut file: BufReader<&File>) -> Result<(Views, Storages)> {
    let mut next = || unpickle(&mut file);
    let (_protocol, _machine, views, keys) = (next()?, next()?, views(next()?)?, next()?);
    let sizes: BTreeMap<_, _> =
        views.iter().map(|(_, view)| (&view.storage, view.dtype.bitsize() as u64 / 8)).collect();
    let (Object::List(keys), mut storages) = (keys, Storages::new()) else {
        return Err(damaged("no list of storages"));
    };
    for key in keys {
        let (key, mut count) = (key.unicode().unwrap_or_default(), [0; 8]);
        let size = sizes.get(&key).ok_or_else(|| damaged("a storage of no tensor"))?;
        let start =
            file.read_exact(&mut count).and_then(|()| file.stream_position()).map_err(damaged)?;
        let end = start.saturating_add(u64::from_le_bytes(count).saturating_mul(*size));
        file.seek(SeekFrom::Start(end)).map_err(damaged)?;
        storages.insert(key, start..end);
    }
    Ok((views, storages))
}

impl View {
    /// None if it reaches past its storage, or repeats its elements as no weight does.
    fn entry(self, storage: &Range<u64>) -> Option<Entry> {
        let Self { dtype, offset, shape, strides, .. } = self;
        let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size))?;
        let mut axes = shape.iter().zip(&strides).filter(|(size, _)| **size > 1);
        let mut step = 1;
        let is_row_major = axes.clone().rev().all(|(size, &stride)| {
            stride == std::mem::replace(&mut step, stride.saturating_mul(*size))
        });
        let span = axes.try_fold(1usize, |span, (size, stride)| {
            span.checked_add((size - 1).checked_mul(*stride)?)
        })?;
        let at = |element: usize| {
            storage.start.checked_add(element.checked_mul(dtype.bitsize() / 8)? as u64)
        };
        let bytes = at(offset)?..at(offset.checked_add(if count == 0 { 0 } else { span })?)?;
        let strides = (!is_row_major).then_some(strides);
        (bytes.end <= storage.end && count <= span.max(1 << 20)).then_some(Entry {
            dtype,
            shape,
            bytes,
            strides,
        })
    }
}

pub fn index(file: &File) -> Result<Vec<(String, Entry)>> {
    let (size, mut reader, mut start) =
        (file.metadata().map_err(damaged)?.len(), BufReader::new(file), Vec::new());
    reader.rewind().map_err(damaged)?;
    reader.by_ref().take(LEGACY_MAGIC.len() as u64).read_to_end(&mut start).map_err(damaged)?;
    let (views, storages) =
        if start == LEGACY_MAGIC { list_legacy(reader) } else { list_zip(reader) }?;
    let placed = |(name, view): (String, View)| {
        let storage = storages.get(&view.storage).filter(|bytes| bytes.end <= size);
        match storage.and_then(|storage| view.entry(storage)) {
            Some(entry) => Ok((name, entry)),
            None => fail!("the tensor {name:?} lies outside its storage, or the file ends early"),
        }
    };
    views.into_iter().map(placed).collect()
}
