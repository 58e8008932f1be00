//! NumPy's `.npy` files.

use std::path::Path;

use ndarray::{ArrayViewD, ShapeBuilder};
use npyz::{Endianness, NpyHeader, Order, TypeChar};
use trtforge_tensor::{DType, Tensor};

use crate::{Parsed, ReadError, in_file, mapped};

/// Reads an array of booleans, integers or floats, in either order and either endianness.
pub fn read_npy(path: &Path) -> Result<Tensor, ReadError> {
    in_file(path, || {
        let file = mapped::map(path)?;
        let mut rest = &file[..];
        let header = NpyHeader::from_reader(&mut rest)
            .map_err(|error| format!("not a .npy file: {error}"))?;
        let (dtype, big_endian) = element_type(&header.dtype())?;
        let shape = header.shape().iter().map(|&length| length as usize).collect();
        let stored =
            Tensor::from_bytes(dtype, shape, file.slice_ref(rest)).map_err(|e| e.to_string())?;
        let fortran = header.order() == Order::Fortran;
        if (!fortran && !big_endian) || stored.is_empty() {
            return Ok(stored);
        }
        // With each element's bytes as one more axis, both conversions are a change of strides.
        let width = [dtype.bits() / 8];
        let mut view = if fortran {
            let shape = [&width, stored.shape()].concat();
            let order: Vec<usize> = (1..shape.len()).chain([0]).collect();
            ArrayViewD::from_shape(shape.f(), stored.bytes()).map(|view| view.permuted_axes(order))
        } else {
            ArrayViewD::from_shape([stored.shape(), &width].concat(), stored.bytes())
        }
        .map_err(|error| error.to_string())?;
        if big_endian {
            view.invert_axis(ndarray::Axis(stored.rank()));
        }
        Ok(Tensor::from_storage(dtype, stored.shape(), view.iter().copied().collect()))
    })
}

fn element_type(dtype: &npyz::DType) -> Parsed<(DType, bool)> {
    let unusable =
        || format!("its elements are {}, not booleans, integers or floats", dtype.descr());
    let npyz::DType::Plain(plain) = dtype else { return Err(unusable()) };
    let element = match (plain.type_char(), plain.size_field()) {
        (TypeChar::Bool, 1) => DType::Bool,
        (TypeChar::Int, 1) => DType::Int8,
        (TypeChar::Int, 2) => DType::Int16,
        (TypeChar::Int, 4) => DType::Int32,
        (TypeChar::Int, 8) => DType::Int64,
        (TypeChar::Uint, 1) => DType::UInt8,
        (TypeChar::Uint, 2) => DType::UInt16,
        (TypeChar::Uint, 4) => DType::UInt32,
        (TypeChar::Uint, 8) => DType::UInt64,
        (TypeChar::Float, 2) => DType::Float16,
        (TypeChar::Float, 4) => DType::Float32,
        (TypeChar::Float, 8) => DType::Float64,
        _ => return Err(unusable()),
    };
    Ok((element, plain.endianness() == Endianness::Big))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(descr: &str, fortran: &str, shape: &str, data: &[u8]) -> Result<Tensor, ReadError> {
        let header =
            format!("{{'descr': '{descr}', 'fortran_order': {fortran}, 'shape': {shape}, }}\n");
        let file = tempfile::NamedTempFile::new().unwrap();
        let start =
            [b"\x93NUMPY\x01\x00".as_slice(), &(header.len() as u16).to_le_bytes()].concat();
        std::fs::write(&file, [&start, header.as_bytes(), data].concat()).unwrap();
        read_npy(file.path())
    }

    #[test]
    fn every_layout_gives_the_same_tensor() {
        let expected = Tensor::new(&[2, 3], vec![1i16, 2, 3, 4, 5, 6]);
        for (fortran, order) in [("False", [1i16, 2, 3, 4, 5, 6]), ("True", [1, 4, 2, 5, 3, 6])] {
            let (little, big) = (order.map(i16::to_le_bytes), order.map(i16::to_be_bytes));
            assert_eq!(read("<i2", fortran, "(2, 3)", little.as_flattened()).unwrap(), expected);
            assert_eq!(read(">i2", fortran, "(2, 3)", big.as_flattened()).unwrap(), expected);
        }
        assert_eq!(
            read(">f4", "False", "()", &2.5f32.to_be_bytes()).unwrap(),
            Tensor::scalar(2.5f32)
        );
    }

    #[test]
    fn text_and_short_data_are_errors() {
        assert!(read("<U1", "False", "(1,)", &[0; 4]).unwrap_err().problem.contains("<U1"));
        assert!(
            read("<f4", "False", "(2,)", &[0; 4]).unwrap_err().problem.contains("takes 8 bytes")
        );
    }
}
