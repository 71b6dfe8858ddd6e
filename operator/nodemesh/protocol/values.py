"""The scalar types of the protocol. Their patterns prevent injection into hosts' configuration."""

from typing import Annotated

from msgspec import Meta

Name = Annotated[str, Meta(pattern=r"\A[a-z0-9][-a-z0-9.]*\Z", max_length=63)]
LongName = Annotated[str, Meta(pattern=r"\A[a-z0-9][-a-z0-9.]*\Z", max_length=253)]
HostPattern = Annotated[str, Meta(pattern=r"\A(\*\.)?[a-z0-9][-a-z0-9.]*\Z", max_length=253)]
PathPrefix = Annotated[str, Meta(pattern=r"\A/[-a-zA-Z0-9_~@:+,=./]*\Z", max_length=256)]
Port = Annotated[int, Meta(ge=1, le=65535)]
Host = Annotated[str, Meta(pattern=r"\A[a-zA-Z0-9:][-a-zA-Z0-9.:]*\Z", max_length=260)]
IpText = Annotated[str, Meta(pattern=r"\A[0-9a-f.:]+\Z", max_length=45)]
PublicKey = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9+/]{42}[AEIMQUYcgkosw048]=\Z")]
Interface = Annotated[str, Meta(pattern=r"\A[a-zA-Z][a-zA-Z0-9_-]*\Z", max_length=15)]
InstanceId = Annotated[str, Meta(pattern=r"\A[0-9a-f]{10}\Z")]
Variable = Annotated[str, Meta(pattern=r"\A[ -<>-~]+\Z")]
ImageKey = Annotated[str, Meta(pattern=r"\A[0-9a-f]{10}\Z")]
FileName = Annotated[str, Meta(pattern=r"\A(?!\.\.?\Z)[-._a-zA-Z0-9]+\Z", max_length=253)]
Word = Annotated[str, Meta(pattern=r"\A[-a-zA-Z0-9.+_]+\Z", max_length=64)]
Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Text = Annotated[str, Meta(max_length=4096)]
Pem = Annotated[str, Meta(max_length=16384)]
